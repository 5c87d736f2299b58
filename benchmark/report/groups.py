"""Groups runs by env and setting, and says what was pooled and what is in doubt."""

import json
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from plainpg.runs.format import digest

from ..logs.runs import EVALUATION, FINISHED, FUNCTIONS, GIVEN, TRAINING, Run, as_text, is_number

LONGEST_VALUE = 40
LONGEST_LABEL = 100


@dataclass
class Group:
    """The seeds of one setting on one env."""

    env_id: str
    label: str
    runs: list[Run]  # those with a score, unless there are none
    measure: str
    unscored: list[Run] = field(default_factory=list)  # the rest

    @property
    def scores(self) -> np.ndarray:
        return np.array([score for run in self.runs if (score := run.score(self.measure)) is not None])

    def results(self, key: str) -> np.ndarray:
        scored = [run for run in self.runs if run.score(self.measure) is not None]
        return np.array([run.summary[key] for run in scored if is_number(run.summary.get(key))])


def varying(runs: list[Run]) -> list[str]:
    """The arguments that are not the same in all of these runs."""
    arguments = [run.arguments for run in runs]
    return sorted(key for key in set().union(*arguments) if len({x.get(key) for x in arguments}) > 1)


def merge_versions(runs: list[Run], notes: list[str]) -> list[Run]:
    versions = defaultdict(set)
    merged = []
    for run in runs:
        versions[run.name].add((run.version, *map(run.config.get, ("driver", "package_hash", "source_hash"))))
        config = {key: x.rpartition("@")[0] if key == "driver" else x for key, x in run.config.items()}
        merged.append(replace(run, version="", config=config | {"package_hash": None, "source_hash": None}))
    for name in [name for name in versions if len(versions[name]) > 1]:
        notes.append(f"{name}: {len(versions[name])} versions of the script are treated as one.")
    return merged


def is_hash(name: str) -> bool:
    """Whether an argument's value says nothing to a reader, or nothing after its @."""
    return name.endswith("_hash") or name in (*FUNCTIONS, "driver", "replaced", "resumed_with", "run", "init_setting")


def readable(run: Run) -> dict[str, str]:
    plain = {key: x for key, x in run.arguments.items() if not is_hash(key) and key != "classic"}
    named = {key: x.partition("@")[0] for key, x in hashed(run).items() if "@" in x}
    named.pop("driver", None)  # which is the run's name
    return plain | named


def hashed(run: Run) -> dict[str, str]:
    return {key: x for key, x in run.arguments.items() if is_hash(key)}


def differences(runs: list[Run], names: list[str], arguments: Callable[[Run], dict[str, str]]) -> list[list[str]]:
    """For each run, those of its arguments that vary among the runs of its name on some env.

    The word `classic` stands for all that --classic chose, so only what departs from that is added to it.
    """
    peers = defaultdict(list)
    for run, name in zip(runs, names, strict=True):
        peers[name, run.config["env_id"], run.source].append((run.preset, arguments(run)))
    shown = defaultdict[str, set[str]](set)
    for (name, *_), alike in peers.items():
        for key in set().union(*(own for _, own in alike)):
            values = {own.get(key) for preset, own in alike if key not in preset or own.get(key) != preset[key]}
            if len(values) > 1:
                shown[name].add(key)
    return [described(arguments(run), run.preset, shown[name]) for run, name in zip(runs, names, strict=True)]


def described(arguments: dict[str, str], preset: dict[str, str], varying: set[str]) -> list[str]:
    words = []
    for key, x in arguments.items():
        if x != preset[key] if key in preset else key in varying:
            words.append(f"{key}={shortened(x, LONGEST_VALUE)}")
    return words


def shortened(text: str, length: int) -> str:
    """One that is cut ends in a hash, so that it still differs from the others."""
    text = " ".join(text.split())
    return text if len(text) <= length else f"{text[: length - 9]}...{digest(text)[:6]}"


def joined(name: str, words: list[str]) -> str:
    """If they do not all fit, the shortest come first, as those say most."""
    label = " ".join([name, *words])
    return label if len(label) <= LONGEST_LABEL else shortened(" ".join([name, *sorted(words, key=len)]), LONGEST_LABEL)


def label_runs(runs: list[Run]) -> list[str]:
    """Each run's name, then what tells it from others of that name: a hash only where nothing else does."""
    names = [run.name for run in runs]
    plain = []
    for run, words in zip(runs, differences(runs, names, readable), strict=True):
        plain.append(joined(f"{run.name} classic" if run.preset else run.name, words))
    versions = defaultdict(set)
    for run, label in zip(runs, plain, strict=True):
        versions[label].add(run.version)
    labels = []
    for run, label, hashes in zip(runs, plain, differences(runs, plain, hashed), strict=True):
        if run.version and len(versions[label]) > 1:
            label = label.replace(run.name, f"{run.name}@{'+'.join(x[:8] for x in run.version.split('+'))}", 1)
        labels.append(run.group or joined(label, hashes))
    return labels


def choose_measure(env_id: str, runs: list[Run], metric: str | None, notes: list[str]) -> str:
    """What all the runs on an env are scored by: like is only ever set against like."""
    foreign = [run for run in runs if run.source != "plainpg" and run.summary]
    lacking = sorted({run.source for run in foreign if run.score(EVALUATION) is None} - {"table"})
    measure = metric or (TRAINING if lacking else EVALUATION)
    if lacking and not metric:
        why = f"the logs of {' and '.join(lacking)} have no evaluation return"
        notes.append(f"{env_id}: every run is scored by the training return of its last episodes, as {why}.")
    if all(run.source == "table" for run in runs):
        return metric or GIVEN
    if any(run.source == "table" for run in runs):
        unknown = "A table does not say whether it holds a training return or an evaluation return: check that."
        notes.append(f"{env_id}: a table's values are set against the {measure} of the rest. {unknown}")
    return measure


def setting_of(run: Run) -> str:
    return json.dumps([run.source, run.version, run.arguments])


def without_copies(runs: list[Run], notes: list[str]) -> list[Run]:
    """A run may be read both from the disk and from W&B. The first is kept, unless only the second is finished."""
    kept: dict[object, Run] = {}
    for i, run in enumerate(runs):
        run_id = run.config.get("run_id")
        key = (run_id, str(run.config["seed"]), run.name) if run_id else i
        first = kept.setdefault(key, run)
        is_copy = first is not run and bool(first.in_wandb) != bool(run.in_wandb)
        if is_copy:
            notes.append(f"{run.path} and {first.path} are one run, which is counted once.")
            kept[key] = first if first.summary else run
            kept[key].in_wandb = first.in_wandb or run.in_wandb
        elif first is not run:
            kept[i] = run
    return list(kept.values())


def repeats(run: Run, other: Run, measure: str) -> bool:
    """Our runs record all that they depend on. Of another library's, only an equal result shows it."""
    if as_text(run.config["seed"]) != as_text(other.config["seed"]) or setting_of(run) != setting_of(other):
        return False
    return run.source == "plainpg" or run.score(measure) == other.score(measure)


def group_runs(runs: list[Run], notes: list[str], metric: str | None = None, labels: Sequence[str] = ()) -> list[Group]:
    by_env = defaultdict(list)
    members = defaultdict(list)
    for run, label in zip(runs, labels or label_runs(runs), strict=True):
        identity = "" if run.group else setting_of(run)
        by_env[str(run.config["env_id"])].append(run)
        members[str(run.config["env_id"]), label, identity].append(run)
    measures = {env_id: choose_measure(env_id, here, metric, notes) for env_id, here in sorted(by_env.items())}
    groups: dict[tuple[str, str], Group] = {}
    for (env_id, label, _), alike in sorted(members.items()):
        while (env_id, label) in groups:  # two settings that read alike are still two
            label += "'"
        groups[env_id, label] = make_group(env_id, label, alike, measures[env_id], notes)
        if len(groups[env_id, label].runs) > 1:
            note_pooling(groups[env_id, label], notes)
    for env_id in by_env:
        note_differences([group for group in groups.values() if group.env_id == env_id], notes)
    return list(groups.values())


def make_group(env_id: str, label: str, runs: list[Run], measure: str, notes: list[str]) -> Group:
    longest = max(run.summary.get("global_step", 0) for run in runs)
    for run in runs:
        if run.source != "plainpg" and run.summary.get("global_step", 0) < FINISHED * longest:
            run.summary = {}
    scored = [run for run in runs if run.score(measure) is not None]
    unscored = [run for run in runs if run.score(measure) is None]
    for run in unscored:
        why = f"has no final {measure}, or one that is NaN" if run.summary else "is unfinished"
        notes.append(f"{run.path} {why}, and is left out of the scores.")
    kept: list[Run] = []
    for run in scored or unscored:
        if first := next((other for other in kept if repeats(run, other, measure)), None):
            notes.append(f"{run.path} is left out: it repeats the setting and seed of {first.path}.")
        else:
            kept.append(run)
        notes += [f"{run.path} warned: {warning}" for warning in run.summary.get("warnings", [])]
    return Group(env_id, label, kept, measure, unscored if scored else [])


def note_pooling(group: Group, notes: list[str]) -> None:
    first = group.runs[0]
    where = f"{group.env_id}, {group.label}: {len(group.runs)} runs are pooled as seeds"
    if first.group:
        unlike = ", ".join(key for key in varying(group.runs) if key != "folder")
        notes.append(f"{where}, as --group says{f', though they differ in {unlike}' if unlike else ''}.")
    elif "folder" in first.config and first.source != "plainpg":
        paths = ", ".join(str(run.path) for run in group.runs)
        notes.append(f"{where}, by their folders' names alone. If they differ, give each --group PATH LABEL: {paths}")
    elif functions := [name for name in FUNCTIONS if name in first.config]:
        doubt = f"Their {' and '.join(functions)} are alike. If those read data that differs"
        notes.append(f"{where}. {doubt}, from a file or the machine, give each method an --exp-name.")


def note_differences(groups: list[Group], notes: list[str]) -> None:
    """Between the settings on one env."""
    steps = np.concatenate([group.results("global_step") for group in groups])
    alike = defaultdict(list)
    if len(set(steps)) > 1:
        span = f"from {steps.min():,.0f} to {steps.max():,.0f} steps"
        notes.append(f"{groups[0].env_id}: runs are of unequal length, {span}. Each curve ends with its shortest run.")
    for group in groups:
        run = group.runs[0]
        but_for_hashes = {key: x.partition("@")[0] if key in FUNCTIONS else x for key, x in run.arguments.items()}
        alike[run.name, run.version, json.dumps(but_for_hashes | {"run": None})].append(group)
    for (name, *_), apart in alike.items():
        if len(apart) > 1 and all(len(group.runs) == 1 for group in apart):
            why = "; ".join(apart[0].runs[0].unseen) or "their functions hold different values, which may be a seed"
            doubt = f"{len(apart)} runs of {name} are kept apart only because {why}"
            fix = "If they are one method, pool them with --group PATH LABEL. If not, give each an --exp-name."
            notes.append(f"{groups[0].env_id}: {doubt}. {fix}")
