"""Find everything that can be compared under some paths, and name whatever is skipped."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from .own import read_archive, read_run
from .peers import logs_same_episodes, read_peer, split_monitors
from .remote import PREFIX, read_project
from .runs import TRAINING, WINDOW, Reading, Run
from .sheets import NotThatTable, read_results

OURS = {"metrics.jsonl", "episodes.csv", "checkpoint.pt", "summary.json"}
NOT_LOGS = {".py", ".pyc", ".log", ".out", ".err", ".sh", ".pkl", ".md", ".png", ".pdf", ".tex", ".mp4", ".zip"}


def walk(root: Path, seen: set[Path]) -> Iterator[tuple[Path, list[str]]]:
    """Every folder once, through symbolic links too."""
    for folder, inner, files in os.walk(root, followlinks=True):
        if Path(folder).resolve() in seen:
            inner.clear()
            continue
        seen.add(Path(folder).resolve())
        inner[:] = sorted(name for name in inner if name != "source" or "config.json" not in files)
        yield Path(folder), sorted(files)


def read_file(path: Path, notes: list[str]) -> list[Run]:
    return read_archive(path, notes) if path.suffix == ".jsonl" else read_results(path, notes)


def read_folder(root: Path, seen: set[Path], notes: list[str], reading: Reading) -> list[Run]:
    runs: list[Run | None] = []
    monitors: dict[Path, list[Path]] = {}
    boards: list[Path] = []
    for folder, files in walk(root, seen):
        events = [name for name in files if "tfevents" in name]
        watched = [name for name in files if name.endswith("monitor.csv")]
        if "metrics.jsonl" in files or ("config.json" in files and (OURS & {*files} or not (events or watched))):
            runs.append(read_run(folder, notes, reading.window))
            continue
        boards += [folder] if events else []
        monitors |= {folder: [folder / name for name in watched]} if watched else {}
        unread = []
        for path in (folder / name for name in files if name not in events + watched and name[0] != "."):
            if path.suffix.lower() in (".csv", ".tsv", ".jsonl") and path.exists():
                try:
                    runs += read_file(path, notes)
                except NotThatTable as error:
                    notes.append(f"Skipped: {error}")
            elif path.suffix not in NOT_LOGS:
                unread.append(path.name)
        if unread:
            notes.append(f"Skipped in {folder}, as no kind of log that is read here: {', '.join(unread)}")

    owners = pair_up(monitors, boards, notes)
    for folder, paths in monitors.items():
        for name, some in split_monitors(paths, notes).items():
            runs.append(read_peer(folder / name, root, some, None if name else owners.get(folder), notes, reading))
    paired = set(owners.values())
    runs += [read_peer(board, root, [], board, notes, reading) for board in boards if board not in paired]
    return [run for run in runs if run]


def pair_up(monitors: dict[Path, list[Path]], boards: list[Path], notes: list[str]) -> dict[Path, Path]:
    """For folders of monitor files, the TensorBoard folder of the same run: the only one near, if the numbers agree."""
    within, owners = defaultdict(list), {}
    for board in boards:
        for outer in (board, *board.parents):
            within[outer].append(board)
    neighbours = Counter(outer for folder in monitors for outer in (folder, *folder.parents))
    for folder, paths in monitors.items():
        near = [within[x][0] for x in (folder, folder.parent) if len(within[x]) == neighbours[x] == 1]
        if within[folder][:1] == [folder]:
            owners[folder] = folder
        elif near and (agree := logs_same_episodes(near[0], paths)) is not False and (agree or within[folder]):
            owners[folder] = near[0]
        elif near:
            notes.append(f"{folder} and {near[0]} are taken for two runs, as nothing shows that they log the same one.")
    return owners


def lies_in(run: Run, path: str) -> bool:
    own = Path(re.sub(r"(?<=\.jsonl):\d+$", "", str(run.path)))  # an archived run's path ends in its line
    return own.resolve().is_relative_to(Path(path).resolve()) or fnmatchcase(str(own), path)


def file_lone_runs(runs: list[Run]) -> None:
    """A script learns the same alone, so such runs join its others, if those had one version of the package."""
    packages: dict[object, set] = defaultdict(set)
    for run in runs:
        packages[run.config.get("script_hash")].update(filter(None, [run.config.get("package_hash")]))
    for run in runs:
        if run.source == "plainpg" and len(found := packages[run.config.get("script_hash")]) == 1 and not run.unseen:
            run.config.setdefault("package_hash", *found)


def find_runs(
    paths: list[Path], notes: list[str], reading: Reading | None = None, groups: Sequence[list[str]] = ()
) -> list[Run]:
    """`groups` are pairs of a path, or a pattern, and the label that the user gives its runs. The last to fit wins."""
    runs: list[Run] = []
    seen: set[Path] = set()
    window, env_id, _ = reading = reading or Reading()
    for path in paths:
        if str(path).startswith(PREFIX):
            found = read_project(path.as_posix().removeprefix(PREFIX), notes, reading)
        elif not path.exists():
            raise ValueError(f"{path} does not exist. Give runs, folders that hold them, or CSV files.")
        else:
            found = read_folder(path, seen, notes, reading) if path.is_dir() else read_file(path, notes)
        if not found:
            notes.append(f"{path} holds no runs that were not read already.")
        runs += found

    file_lone_runs(runs)
    known, numbered = {str(run.config["env_id"]) for run in runs if run.config["env_id"]}, defaultdict(set)
    for run in runs:
        if run.summary and window != WINDOW and run.smoothing == f"mean of the last {window} episodes":
            run.summary["train_return"] = float(run.series[TRAINING][-1, 2])  # so that the table ends as the curve does
        if not run.config["env_id"]:
            run.config["env_id"] = env_id or (min(known) if len(known) == 1 else "unknown")
            if not env_id:
                notes.append(f"{run.path} names no env, so it is filed under {run.config['env_id']}. See --env-id.")
        run.group = next((label for path, label in reversed(groups) if lies_in(run, path)), run.group)
        if "folder" in run.config and run.source != "plainpg" and not run.group:
            numbered[run.config["env_id"], re.sub(r"\d+", "", run.name)].add((run.name, run.config["folder"]))
    if unused := [text for text, _ in groups if not any(lies_in(run, text) for run in runs)]:
        raise ValueError(f"--group {unused[0]}: none of the runs that were read is there.")
    for names in [sorted(name for name, _ in alike) for alike in numbered.values() if len(alike) > 1]:
        fix = "If they are seeds of one setting, give them one label with --group PATH LABEL."
        notes.append(f"These are kept apart, as their folders do not say what they are: {', '.join(names)}. {fix}")
    return runs
