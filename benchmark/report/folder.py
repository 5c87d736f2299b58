"""Puts a comparison's files in its folder, and touches none there that an earlier comparison did not write."""

import json
from pathlib import Path

from plainpg.runs.format import digest

from ..logs.runs import WRITTEN


def deliver(drafts: Path, out: Path, inputs: list[Path]) -> None:
    files = {path.name: path.read_bytes() for path in drafts.iterdir()}
    try:
        written = dict(json.loads((out / WRITTEN).read_text())) if (out / WRITTEN).exists() else {}
    except (ValueError, TypeError):
        raise ValueError(f"{out / WRITTEN} is damaged. Empty that folder, or give another --out.") from None
    read = {path.resolve() for path in inputs}
    ours = []
    for path in out.glob("*"):
        was_written = path.name in written and path.is_file() and digest(path.read_bytes()) == written[path.name]
        if was_written and path.resolve() not in read:
            ours.append(path)
    theirs = [name for name in sorted(files) if (out / name).exists() and out / name not in ours]
    if theirs:
        names = ", ".join(theirs)
        raise ValueError(f"{out} holds {names}, which compare did not write or which you changed. Give another --out.")
    out.mkdir(parents=True, exist_ok=True)
    for path in ours:
        path.unlink()
    (out / WRITTEN).write_text(json.dumps({name: digest(content) for name, content in files.items()}, indent=2))
    for name, content in files.items():
        (out / name).write_bytes(content)
