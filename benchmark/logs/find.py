"""Find everything that can be compared under some paths, and name whatever is skipped."""

import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

from .configs import Record, tracked_boards, zoo_record
from .monitors import Monitor, read_monitors, split_into_runs
from .own import read_archive, read_run
from .peers import logs_same_episodes, read_peer
from .remote import PREFIX, read_project
from .runs import TRAINING, UNKNOWN, WINDOW, WRITTEN, Reading, Run
from .sheets import NotThatTable, read_results

OURS = {"metrics.jsonl", "episodes.csv", "checkpoint.pt", "summary.json"}
NOT_LOGS = {".py", ".pyc", ".log", ".out", ".err", ".sh", ".pkl", ".md", ".png", ".pdf", ".tex", ".mp4", ".zip"}
READ_WITH_MONITORS = {"evaluations.npz", "args.yml", "config.yml", "command.txt"}


def walk(root: Path, seen: set[Path]) -> Iterator[tuple[Path, list[str]]]:
    """Every folder once, through symbolic links too."""
    for folder, inner, files in os.walk(root, followlinks=True):
        if Path(folder).resolve() in seen:
            inner.clear()
            continue
        seen.add(Path(folder).resolve())
        if "config.json" in files and "source" in inner:
            inner.remove("source")
        if any(name.endswith(".wandb") for name in files):  # W&B's own copy of a run
            inner.clear()
            continue
        inner.sort()
        yield Path(folder), sorted(set(files) - written_by_compare(Path(folder), files))


def written_by_compare(folder: Path, files: list[str]) -> set[str]:
    with suppress(OSError, ValueError, TypeError):
        return set(json.loads((folder / WRITTEN).read_text())) if WRITTEN in files else set()
    return set()


def read_file(path: Path, notes: list[str]) -> list[Run]:
    return read_archive(path, notes) if path.suffix == ".jsonl" else read_results(path, notes)


def read_tables(folder: Path, names: list[str], notes: list[str]) -> list[Run]:
    runs = []
    unread = []
    for path in (folder / name for name in names if not name.startswith(".")):
        if path.suffix.lower() in (".csv", ".tsv", ".jsonl") and path.exists():
            try:
                runs += read_file(path, notes)
            except NotThatTable as error:
                notes.append(f"Skipped: {error}")
        elif path.suffix not in NOT_LOGS and path.name not in READ_WITH_MONITORS:
            unread.append(path.name)
    if unread:
        notes.append(f"Skipped in {folder}, as no kind of log that is read here: {', '.join(unread)}")
    return runs


def read_folder(root: Path, seen: set[Path], notes: list[str], reading: Reading) -> list[Run]:
    runs: list[Run | None] = []
    monitors: dict[Path, list[Monitor]] = {}
    boards: list[Path] = []
    for folder, files in walk(root, seen):
        events = [name for name in files if "tfevents" in name]
        watched = [name for name in files if name.endswith("monitor.csv")]
        may_be_ours = bool(OURS.intersection(files)) or not (events or watched)
        if "metrics.jsonl" in files or ("config.json" in files and may_be_ours):
            runs.append(read_run(folder, notes, reading.window))
            continue
        if events:
            boards.append(folder)
        if watched:
            monitors[folder] = read_monitors([folder / name for name in watched], notes)
        runs += read_tables(folder, [name for name in files if name not in events + watched], notes)
    runs += read_peers(root, monitors, boards, notes, reading)
    return [run for run in runs if run]


def read_peers(
    root: Path, monitors: dict[Path, list[Monitor]], boards: list[Path], notes: list[str], reading: Reading
) -> Iterator[Run | None]:
    tracked = tracked_boards(root) if monitors or boards else {}
    paired = set()
    owners = pair_up(monitors, boards, notes)
    for folder, found in monitors.items():
        record = zoo_record(folder)
        board = owners.get(folder)
        if record and (named := board_of(record, [*boards, *tracked])):
            board = named
        if board:
            paired.add(board.resolve())
            record = tracked.get(board.resolve(), record)
        for name, some in split_into_runs(found, notes).items():
            own = (None, None) if name else (board, record)  # of several runs in a folder, neither is known
            yield read_peer(folder / name, root, some, *own, notes, reading)
    for board in boards:
        if board.resolve() not in paired:
            yield read_peer(board, root, [], board, tracked.get(board.resolve()), notes, reading)


def board_of(record: Record, boards: list[Path]) -> Path | None:
    """The Zoo names the folder of a tracked run's TensorBoard logs after that run alone."""
    name = Path(record.config.get("tensorboard_log") or "").name
    is_own = record.config.get("track")
    return next((board for board in boards if is_own and name in board.parts), None)


def pair_up(monitors: dict[Path, list[Monitor]], boards: list[Path], notes: list[str]) -> dict[Path, Path]:
    """For folders of monitor files, the TensorBoard folder of the same run: the only one near, if the numbers agree."""
    within = defaultdict(list)
    for board in boards:
        for outer in (board, *board.parents):
            within[outer].append(board)
    neighbours = Counter(outer for folder in monitors for outer in (folder, *folder.parents))
    owners = {}
    for folder, found in monitors.items():
        near = [within[x][0] for x in (folder, folder.parent) if len(within[x]) == neighbours[x] == 1]
        if folder in within[folder]:
            owners[folder] = folder
        elif near:
            agree = logs_same_episodes(near[0], found)
            if agree or (agree is None and within[folder]):
                owners[folder] = near[0]
            else:
                doubt = "as nothing shows that they log the same one"
                notes.append(f"{folder} and {near[0]} are taken for two runs, {doubt}.")
    return owners


def lies_in(run: Run, path: str) -> bool:
    places = [re.sub(r"(?<=\.jsonl):\d+$", "", str(run.path))]  # an archived run's path ends in its line
    if run.in_wandb:
        places.append(PREFIX + run.in_wandb)  # without its group
    return any(Path(x).resolve().is_relative_to(Path(path).resolve()) or fnmatchcase(x, path) for x in places)


def file_lone_runs(runs: list[Run]) -> None:
    """A script learns the same alone, so such runs join its others, if those had one version of the package."""
    packages: dict[object, set] = defaultdict(set)
    for run in runs:
        packages[run.config.get("script_hash")].update(filter(None, [run.config.get("package_hash")]))
    for run in runs:
        if run.source == "plainpg" and len(found := packages[run.config.get("script_hash")]) == 1 and not run.unseen:
            run.config.setdefault("package_hash", *found)


def read_path(path: Path, seen: set[Path], notes: list[str], reading: Reading) -> list[Run]:
    if str(path).startswith(PREFIX):
        return read_project(path.as_posix().removeprefix(PREFIX), notes, reading)
    if not path.exists():
        raise ValueError(f"{path} does not exist. Give runs, folders that hold them, or CSV files.")
    return read_folder(path, seen, notes, reading) if path.is_dir() else read_file(path, notes)


def file_under_envs(runs: list[Run], given: str, notes: list[str]) -> None:
    """A project in W&B may hold any env, so only plain logs are taken to be of the one env that the rest name."""
    known = {str(run.config["env_id"]) for run in runs if run.config["env_id"]}
    for run in (run for run in runs if not run.config["env_id"]):
        is_tracked = "run_id" in run.config
        is_clear = len(known) == 1 and not is_tracked
        run.config["env_id"] = given or (min(known) if is_clear else UNKNOWN)
        if not given:
            notes.append(f"{run.path} names no env, so it is filed under {run.config['env_id']}. See --env-id.")
        if not given and is_tracked:
            run.config.setdefault("undescribed", []).append("their env is unknown")


def note_numbered_folders(runs: list[Run], notes: list[str]) -> None:
    numbered = defaultdict(set)
    for run in runs:
        if "folder" in run.config and run.source != "plainpg" and not run.group:
            numbered[run.config["env_id"], re.sub(r"\d+", "", run.name)].add((run.name, run.config["folder"]))
    for alike in (alike for alike in numbered.values() if len(alike) > 1):
        names = ", ".join(sorted(name for name, _ in alike))
        fix = "If they are seeds of one setting, give them one label with --group PATH LABEL."
        notes.append(f"These are kept apart, as their folders do not say what they are: {names}. {fix}")


def find_runs(
    paths: list[Path], notes: list[str], reading: Reading | None = None, groups: Sequence[list[str]] = ()
) -> list[Run]:
    """`groups` are pairs of a path, or a pattern, and the label that the user gives its runs. The last to fit wins."""
    reading = reading or Reading()
    runs: list[Run] = []
    seen: set[Path] = set()
    for path in paths:
        found = read_path(path, seen, notes, reading)
        if not found:
            notes.append(f"{path} holds no runs that were not read already.")
        runs += found

    file_lone_runs(runs)
    file_under_envs(runs, reading.env_id, notes)
    for run in runs:
        if run.summary and reading.window != WINDOW and run.smoothing == f"mean of the last {reading.window} episodes":
            run.summary["train_return"] = float(run.series[TRAINING][-1, 2])  # so that the table ends as the curve does
    for path_or_pattern, label in groups:
        members = [run for run in runs if lies_in(run, path_or_pattern)]
        if not members:
            raise ValueError(f"--group {path_or_pattern}: none of the runs that were read is there.")
        for run in members:
            run.group = label
    note_numbered_folders(runs, notes)
    return runs
