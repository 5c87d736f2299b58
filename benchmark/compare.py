"""Find runs at any depth, group them by env and setting, and write tables and learning curves."""

import argparse
import itertools
import json
import sys
import tempfile
from collections import defaultdict
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

import numpy as np

try:
    import pandas as pd

    from .logs.find import find_runs
    from .logs.own import write_archive
    from .logs.runs import GIVEN, TRAINING, UNKNOWN, Reading, Run, is_number
    from .logs.sheets import read_references
    from .report import plots, stats, wandb_report
    from .report.folder import deliver
    from .report.groups import Group, group_runs, is_hash, label_runs, merge_versions, varying, without_copies
    from .report.tables import Row, as_latex, as_markdown, as_text, escape, write_csv
except ImportError as error:
    sys.exit(f"error: comparing runs needs {error.name}: pip install pandas scipy matplotlib")

Scores = dict[str, dict[str, np.ndarray]]  # by label, then by env
COLUMNS = "env setting seed path score measure train_return global_step train_seconds".split()  # of `read_runs`


def interval(name: str, estimate: stats.Estimate) -> Row:
    return dict(zip([name, "ci_low", "ci_high"], (x if x is None else float(x) for x in estimate), strict=True))


def result_row(group: Group) -> Row:
    scores = group.scores
    row: Row = {"env_id": group.env_id, "label": group.label, "seeds": len(scores), "mean": None, "iqm": None}
    row |= {"ci_low": None, "ci_high": None}
    if len(scores):
        row |= interval("mean", stats.mean(scores)) | {"iqm": stats.iqm(scores)}
    for column, key in {"train_return": "train_return", "steps": "global_step", "seconds": "train_seconds"}.items():
        row[column] = float(values.mean()) if len(values := group.results(key)) else None
    return row | {"measure": group.measure}


def run_rows(groups: list[Group]) -> list[Row]:
    runs = [(group, run) for group in groups for run in group.runs + group.unscored]
    names = varying([run for _, run in runs if "folder" not in run.config and run.source != "table"])
    rows = []
    for group, run in runs:
        row: Row = {"env": group.env_id, "setting": group.label, "seed": run.config["seed"]}
        row["score"] = run.score(group.measure)
        values = run.arguments | {name: x for name, x in run.config.items() if is_number(x)}
        rows.append(row | {f"{name}_argument" if name in row else name: values.get(name) for name in names})
    return rows


def swept_arguments(groups: list[Group]) -> list[str]:
    """Those that vary among the runs of one name on one env."""
    alike: dict[tuple, list[Run]] = defaultdict(list)
    for group in groups:
        alike[group.env_id, group.runs[0].name] += group.runs
    return sorted({name for runs in alike.values() for name in varying(runs) if not is_hash(name)})


def normalised_scores(groups: list[Group], reference: Path | None, notes: list[str]) -> Scores:
    """On each env, the reference's low scores 0 and its high 1. By default those are the worst and the best run."""
    if any(group.env_id == UNKNOWN for group in groups):
        notes.append("Runs whose env is unknown are not ranked, as they may be of different envs. Give --env-id.")
    groups = [group for group in groups if group.env_id != UNKNOWN]
    everything: dict[str, list[float]] = defaultdict(list)
    for group in groups:
        everything[group.env_id] += group.scores.tolist()
    ranges = {env_id: (min(x), max(x)) for env_id, x in everything.items() if x}
    if reference:
        given = read_references(reference, notes)
        if missing := sorted(ranges.keys() - given.keys()):
            raise ValueError(f"{reference} has no row for {', '.join(missing)}. Add one for each env.")
        ranges = given
    scores: Scores = defaultdict(dict)
    for group in groups:
        if len(x := group.scores):
            low, high = ranges[group.env_id]
            scores[group.label][group.env_id] = (x - low) / (high - low) if high != low else np.full(len(x), 0.5)
    return scores


def aggregate_rows(scores: Scores, notes: list[str]) -> list[Row]:
    env_ids = set().union(*scores.values())
    rows = []
    if len(env_ids) < 2:
        return []
    for label, by_env in scores.items():
        if missing := sorted(env_ids - by_env.keys()):
            notes.append(f"{label} is left out of the IQM across envs: it has no score on {', '.join(missing)}.")
            continue
        if len(set(map(len, by_env.values()))) > 1:
            notes.append(f"{label} has more seeds on some envs, which so weigh more in its IQM across envs.")
        rows.append({"label": label, "envs": len(by_env)} | interval("iqm", stats.aggregate_iqm([*by_env.values()])))
    return sorted(rows, key=lambda row: -row["iqm"])


def improvement_rows(scores: Scores, labels: list[str]) -> list[Row]:
    rows = []
    for label, other in itertools.combinations([label for label in labels if label in scores], 2):
        if shared := sorted(scores[label].keys() & scores[other].keys()):
            ours, theirs = ([scores[name][env_id] for env_id in shared] for name in (label, other))
            chance = interval("probability", stats.probability_of_improvement(ours, theirs))
            rows.append({"label": label, "beats": other, "envs": len(shared)} | chance)
    return rows


def choose(runs: list[Run], args: argparse.Namespace, notes: list[str]) -> tuple[list[Group], list[str]]:
    """The groups to show, and their labels in order, after --label and --only."""
    labels = label_runs(runs)
    places = sorted(set(labels))  # a setting keeps its place, and so its colour, under a new name

    def matching(pattern: str) -> list[str]:
        found = [pattern] if pattern in places else [x for x in places if fnmatchcase(x, pattern)]
        if not found:
            raise ValueError(f"no setting is labelled `{pattern}`. There are: {'; '.join(places)}")
        return found

    for pattern, name in args.label:
        old, *others = matching(pattern)
        if others or (name in labels and name != old):
            raise ValueError(f"--label would call two settings `{name}`. Give each a name of its own.")
        labels = [name if label == old else label for label in labels]
        places[places.index(old)] = name
    order = list(dict.fromkeys(label for pattern in args.only for label in matching(pattern)))
    kept = [i for i, label in enumerate(labels) if label in order]
    groups = group_runs([runs[i] for i in kept], notes, args.metric, [labels[i] for i in kept])
    order += sorted({group.label for group in groups} - set(order))
    return sorted(groups, key=lambda group: (group.env_id, order.index(group.label))), order


def add_caveats(groups: list[Group], metric: str | None, notes: list[str]) -> None:
    for group in groups:
        if (seeds := len(group.scores)) < stats.MIN_SEEDS:
            few = f"too few seeds for an interval ({seeds}; it takes {stats.MIN_SEEDS})"
            notes.append(f"{group.env_id}, {group.label}: {few}.")
    if any(stats.MIN_SEEDS <= len(group.scores) < stats.ENOUGH_SEEDS for group in groups):
        few = f"Fewer than {stats.ENOUGH_SEEDS} is too few seeds for the interval of a mean to hold its 95%"
        notes.append(f"{few} when scores are skewed or some seeds fail. The other intervals hold up better.")
    smoothings = sorted({run.smoothing for group in groups for run in group.runs} - {""})
    if metric:
        notes.append(f"A setting beats another if its {metric} is higher.")
    elif smoothings:
        notes.append(f"A curve's training return is the {', or the '.join(smoothings)}.")
    notes.append("Unless a note says otherwise, pooled runs logged the same code and arguments, but for the seed.")


def write_tables(tables: dict[str, tuple[str, list[Row]]], notes: list[str], out: Path) -> str:
    """Gives them as text for the terminal."""
    markdown = []
    text = ""
    for name, (title, rows) in tables.items():
        if rows:
            text += f"{title}\n{as_text(rows)}\n\n"
            write_csv(rows, out / f"{name}.csv")
            markdown.append(f"## {escape(title)}\n\n{as_markdown(rows)}")
    if notes:
        markdown.append("## Notes\n\n" + "".join(f"- {escape(note)}\n" for note in notes))
    (out / "results.md").write_text("\n".join(markdown), encoding="utf-8")
    return text + "".join(f"note: {note}\n" for note in notes)


def draw_curves(groups: list[Group], labels: list[str], args: argparse.Namespace, out: Path) -> None:
    look = plots.Look(args.band, args.size, args.title, args.xlabel, args.ylabel)
    for name, against_time in (("curves_steps", False), ("curves_time", True)):
        plots.plot_curves(groups, labels, args.metric or TRAINING, [against_time], out / name, look)
    evaluations = [len(run.series.get("eval/return", ())) for group in groups for run in group.runs]
    if not args.metric and min(evaluations) > 1:
        plots.plot_curves(groups, labels, "eval/return", [False], out / "curves_evaluation", look._replace(ylabel=None))


def report(groups: list[Group], labels: list[str], args: argparse.Namespace, notes: list[str], out: Path) -> str:
    scores = normalised_scores(groups, args.reference, notes)
    merits = {label: stats.iqm(*by_env.values()) for label, by_env in scores.items()}
    leaders = sorted(labels, key=lambda label: -merits.get(label, -np.inf))[: len(plots.LINES)]
    if len(leaders) < len(labels):
        notes.append(f"The plots and probabilities show the best {len(leaders)} of {len(labels)} settings.")
    results = [*map(result_row, groups)]
    aggregate = aggregate_rows(scores, notes)
    measure = " or ".join(sorted({group.measure for group in groups}))

    (out / "results.tex").write_text(as_latex(results, labels), encoding="utf-8")
    each_run = run_rows(groups)
    write_csv(each_run, out / "runs.csv")
    if swept := [name for name in swept_arguments(groups) if name in each_run[0]]:
        plots.plot_arguments(each_run, swept, measure, out / "arguments")
    shown = [label for label in labels if label in leaders]
    draw_curves([group for group in groups if group.label in shown], shown, args, out)
    rows = [row for label in shown for row in aggregate if row["label"] == label]
    if rows:
        plots.plot_aggregate(rows, shown, measure, out / "aggregate")
    env_ids = set().union(*scores.values())
    if complete := {label: [*by_env.values()] for label, by_env in scores.items() if by_env.keys() == env_ids}:
        plots.plot_profiles(complete, shown, measure, out / "profiles")
    tables = {
        "results": (f"Final {measure}, with a 95% interval for the mean", results),
        "aggregate": (f"IQM of normalised {measure} across envs, with a 95% interval", aggregate),
        "improvement": ("Probability that one setting beats another", improvement_rows(scores, leaders)),
    }
    return write_tables(tables, notes, out)


def wandb_filters(args: argparse.Namespace) -> dict | None:
    wanted = {"group": args.wandb_group, "tags": args.wandb_tag}
    for key, _, text in (x.partition("=") for x in args.wandb_config):
        wanted.setdefault(f"config.{key}", []).append(text)
        with suppress(ValueError):
            wanted[f"config.{key}"].append(json.loads(text))  # as a number too
    return {key: {"$in": values} for key, values in wanted.items() if values} or None


def read_runs(*paths: str | Path, metric: str | None = None) -> pd.DataFrame:
    """A row for each run under some paths, with its setting, its results and its arguments. `attrs` has the notes."""
    notes: list[str] = []
    groups = group_runs(without_copies(find_runs([Path(x) for x in paths], notes), notes), notes, metric)
    rows = []
    for group, run in ((x, run) for x in groups for run in x.runs + x.unscored):
        row = {"env": group.env_id, "setting": group.label, "seed": run.config["seed"], "path": str(run.path)}
        row |= {"score": run.score(group.measure), "measure": group.measure}
        row |= {key: run.summary.get(key) for key in ("train_return", "global_step", "train_seconds")}
        rows.append(row | {key: x for key, x in run.config.items() if key not in row})
    table = pd.DataFrame(rows, columns=None if rows else COLUMNS)
    table.attrs["notes"] = notes
    return table


def compare(args: argparse.Namespace) -> None:
    notes: list[str] = []
    if args.wandb_report:
        wandb_report.check_installed()
    runs = find_runs(args.folders, notes, Reading(args.smoothing, args.env_id or "", wandb_filters(args)), args.group)
    runs = without_copies(runs, notes)
    if not runs:
        raise ValueError(" ".join(["found no run to compare.", *notes]))
    logged = {name for run in runs for name in [*run.series, *run.finals]} - {TRAINING}
    args.metric = {name.replace("/", "_"): name for name in logged}.get(args.metric, args.metric)  # as in summary.json
    if args.metric and args.metric not in logged and logged != {GIVEN}:
        raise ValueError(f"no run logged `{args.metric}`. There are: {', '.join(sorted(logged - {GIVEN}))}")
    for run in runs:  # two runs may mean different envs by one name
        for name, kwargs in run.named_envs.items():
            if str(args.metric).startswith(f"eval/{name}/"):
                run.config[f"eval_envs.{name}"] = kwargs
    groups, labels = choose(merge_versions(runs, notes) if args.merge_versions else runs, args, notes)
    add_caveats(groups, args.metric, notes)
    with tempfile.TemporaryDirectory() as drafts, plots.styled(args.style):
        text = report(groups, labels, args, notes, Path(drafts))
        tables = Path(drafts, "results.md").read_text("utf-8")
        deliver(Path(drafts), args.out, [*args.folders, *filter(None, [args.reference, args.style])])
    if args.archive:
        write_archive([run for group in groups for run in group.runs], args.archive, args.metric)
    print(f"{text}Wrote the tables and plots to {args.out}")
    if args.wandb_report:
        print(f"The report is at {wandb_report.save_report(args.wandb_report, groups, tables)}")


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add(
        "folders",
        nargs="+",
        type=Path,
        metavar="PATH",
        help="runs, folders, CSV tables, archives, wandb:ENTITY/PROJECT",
    )
    add("--out", type=Path, required=True, help="the folder for the tables and plots")
    add("--metric", metavar="NAME", help="compare this logged metric, not the return")
    add("--label", nargs=2, action="append", default=[], metavar=("OLD", "NEW"), help="rename a setting")
    add("--group", nargs=2, action="append", default=[], metavar=("PATH", "LABEL"), help="its runs are one setting")
    add("--only", nargs="+", default=["*"], metavar="LABEL", help="show these settings, in this order; * is a wildcard")
    add("--smoothing", type=int, metavar="EPISODES", help="a training return is the mean of the last so many")
    add("--reference", type=Path, metavar="CSV", help="columns env,low,high: the scores that count as 0 and 1")
    add("--env-id", help="the env of runs that do not record theirs, whatever their folders are called")
    add("--archive", type=Path, metavar="FILE.jsonl", help="also keep just enough to redraw them, a few kB a run")
    add("--merge-versions", action="store_true", help="ignore edits to the code between its runs")
    add = parser.add_argument_group("Weights & Biases").add_argument
    add("--wandb-group", nargs="+", default=[], metavar="GROUP", help="read only the runs of these groups")
    add("--wandb-tag", nargs="+", default=[], metavar="TAG", help="read only runs with one of these tags")
    add("--wandb-config", nargs="+", default=[], metavar="KEY=VALUE", help="read only runs with such a config")
    add("--wandb-report", metavar="ENTITY/PROJECT", help="also save the comparison there, as a report")
    add = parser.add_argument_group("learning curves").add_argument
    add("--band", choices=plots.BANDS, default="seeds", help="what is drawn around a mean (default: the seeds' range)")
    add("--size", nargs=2, type=float, metavar=("WIDTH", "HEIGHT"), help="in inches, with the legend")
    add("--title", help="in place of the line that says what the curves show; '' for none")
    add("--xlabel", help="of the curves against steps")
    add("--ylabel")
    add("--style", type=Path, metavar="FILE.mplstyle", help="a matplotlib style file, for every figure")
    args = parser.parse_args(argv)
    if args.size and not all(1 <= inches <= 100 for inches in args.size):
        parser.error("--size is in inches, from 1 to 100.")
    if args.style and not args.style.is_file():
        parser.error(f"--style {args.style} does not exist. Give the path of a matplotlib style file.")
    if args.smoothing is not None and not 1 <= args.smoothing <= 1_000_000:
        parser.error("--smoothing must be from 1 to 1,000,000 episodes.")
    try:
        compare(args)
    except (ValueError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
