"""Finds a program, and the code that is as much part of it as its own text."""

import ast
import os
import re
from pathlib import Path

import plainpg
from plainpg.runs.format import package_sources
from plainpg.sources import imported_names, local_sources

INSTALLED = Path(plainpg.__file__).parents[1]  # the clone, or site-packages


def locate(name: str, folders: list[Path]) -> Path | None:
    relative = f"{name.replace('.', '/')}.py"
    given = map(Path, filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)))
    ours = [INSTALLED] if name.startswith(("pg_", "ppo_", "examples.")) else []
    return next((x / relative for x in [*folders, Path(), *given, *ours] if (x / relative).is_file()), None)


def find_script(name: str) -> Path:
    """A path to a script, or the name of one that is in the working directory or installed."""
    paths = [path for path in (Path(name), Path(f"{name}.py"), locate(name, [])) if path and path.is_file()]
    if not paths:
        raise ValueError(f"no script `{name}`. Give a path, or a name such as ppo_discrete.")
    return paths[0].resolve()


def imported_code(program: Path, importers: tuple[Path, ...] = ()) -> dict[str, bytes]:
    """By file name: the plainpg package, the scripts that it imports, and any module through which it does."""
    found: dict[str, bytes] = {}
    try:
        ast.parse(program.read_bytes())
    except SyntaxError as error:
        raise ValueError(f"{program}, line {error.lineno}: {error.msg}") from error
    for name in filter(None, imported_names(program.read_bytes(), "")):
        if name.partition(".")[0] == "plainpg":
            found |= package_sources()
        path = None if name.startswith("plainpg") else locate(name, [x.parent for x in (*importers, program)])
        if not path or path.resolve() in (*importers, program):
            continue
        inner = imported_code(path.resolve(), (*importers, program))
        source = path.read_bytes()
        if inner or re.search(rb"(?m)^ALGORITHM = ", source):
            found |= inner | {f"{name.replace('.', '/')}.py": source}
            if "." in name:  # a copy of its package must still find the modules that are not copied
                original = path.resolve().with_name("__init__.py")
                text = original.read_bytes() if original.exists() else b""
                text += f"\n__path__.append({str(original.parent)!r})\n".encode()
                found[f"{name.rpartition('.')[0].replace('.', '/')}/__init__.py"] = text
    return found


def other_code(program: Path, words: list[str]) -> dict[str, bytes]:
    """The local modules that it imports, or that these words of its command line name, as `module:Name` does.

    They are not copied, because an env's module may read files that lie beside it.
    """
    given = map(Path, filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)))
    named = [name for word in words for name in re.findall(r"([\w.]+)[:(]", word)]
    sources = local_sources({program.name: program}, named, [program.parent, Path().absolute(), *given])
    frozen = {program.name, *imported_code(program)}
    return {name: source for name, source in sorted(sources.items()) if name not in frozen}
