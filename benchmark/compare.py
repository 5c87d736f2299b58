"""Find runs at any depth, group them by env and setting, and write tables and learning curves."""

import argparse
import itertools
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np

from .jobs import slug
from .runs import Group, archive, find_runs, group_runs, merge_versions
from .tables import Row, as_markdown, as_text, escape, write_csv

try:
    from . import plots, stats
except ImportError as error:
    sys.exit(f"error: comparing runs needs {error.name}: pip install scipy matplotlib")

Scores = dict[str, dict[str, np.ndarray]]  # by label, then by env


def interval(name: str, estimate: stats.Estimate) -> Row:
    return dict(zip([name, "ci_low", "ci_high"], (x if x is None else float(x) for x in estimate), strict=True))


def result_row(group: Group) -> Row:
    scores = group.results()
    row: Row = {"env_id": group.env_id, "label": group.label, "seeds": len(scores), "mean": None, "iqm": None}
    row |= interval("mean", stats.mean(scores) if len(scores) else stats.Estimate(None))
    row["iqm"] = float(stats.iqm(scores)) if len(scores) else None
    for column, key in {"train_return": "train_return", "steps": "global_step", "seconds": "train_seconds"}.items():
        row[column] = float(values.mean()) if len(values := group.results(key)) else None
    return row


def normalised_scores(groups: list[Group]) -> Scores:
    """On each env, the worst run of any setting scores 0 and the best 1. If all are equal, each scores 1/2."""
    everything: dict[str, list[float]] = defaultdict(list)
    for group in groups:
        everything[group.env_id] += group.results().tolist()
    scores: Scores = defaultdict(dict)
    for group in groups:
        if len(x := group.results()):
            low, high = min(everything[group.env_id]), max(everything[group.env_id])
            scores[group.label][group.env_id] = (x - low) / (high - low) if high > low else np.full(len(x), 0.5)
    return scores


def aggregate_rows(scores: Scores, notes: list[str]) -> list[Row]:
    env_ids, rows = set().union(*scores.values()), []
    for label, by_env in scores.items() if len(env_ids) > 1 else []:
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


def leading_labels(groups: list[Group], scores: Scores, notes: list[str]) -> list[str]:
    """The best settings first, and no more than a plot can tell apart."""

    def merit(label: str) -> float:
        return stats.iqm(*scores[label].values()) if label in scores else -1

    labels = sorted(sorted({group.label for group in groups}), key=merit, reverse=True)
    if len(labels) > len(plots.LINES):
        notes.append(f"The plots and probabilities show the best {len(plots.LINES)} of {len(labels)} settings.")
    return labels[: len(plots.LINES)]


def compare(folders: list[Path], out: Path, archive_dir: Path | None, merge: bool = False) -> None:
    notes: list[str] = []
    runs = find_runs(folders, notes)
    groups = group_runs(merge_versions(runs, notes) if merge else runs, notes)
    if not groups:
        raise ValueError(" ".join(["found no run to compare.", *notes]))
    for group in groups:
        if (seeds := len(group.results())) < stats.MIN_SEEDS:
            few = f"too few seeds for an interval ({seeds}; it takes {stats.MIN_SEEDS})"
            notes.append(f"{group.env_id}, {group.label}: {few}.")
    scores = normalised_scores(groups)
    leaders = leading_labels(groups, scores, notes)
    aggregate = aggregate_rows(scores, notes)
    tables = {
        "results": ("Final evaluation return, with a 95% interval for the mean", [*map(result_row, groups)]),
        "aggregate": ("IQM of normalised return across envs, with a 95% interval", aggregate),
        "improvement": ("Probability that one setting beats another", improvement_rows(scores, leaders)),
    }

    out.mkdir(parents=True, exist_ok=True)
    for stale in ("aggregate.csv", "aggregate.png", "aggregate.pdf", "improvement.csv"):
        (out / stale).unlink(missing_ok=True)
    markdown = []
    for name, (title, rows) in tables.items():
        if rows:
            print(f"{title}\n{as_text(rows)}\n")
            write_csv(rows, out / f"{name}.csv")
            markdown.append(f"## {title}\n\n{as_markdown(rows)}")
    if notes:
        print(*(f"note: {note}" for note in notes), sep="\n")
        markdown.append("## Notes\n\n" + "".join(f"- {escape(note)}\n" for note in notes))
    (out / "results.md").write_text("\n".join(markdown), encoding="utf-8")

    shown = [group for group in groups if group.label in leaders]
    plots.plot_curves(shown, against_time=False, stem=out / "curves_steps")
    plots.plot_curves(shown, against_time=True, stem=out / "curves_time")
    if aggregate:
        plots.plot_aggregate(aggregate[: len(plots.LINES)], out / "aggregate")
    for group in groups if archive_dir else []:
        for run in group.runs:
            name = slug(f"{run.name[:30]}-{run.config['seed']}-{run.config.get('run_id')}")
            archive(run, Path(archive_dir or "", slug(group.env_id), name))
    print(f"Wrote the tables and plots to {out}")


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("folders", nargs="+", type=Path, metavar="DIR", help="runs, or folders that hold them")
    parser.add_argument("--out", type=Path, required=True, help="the folder for the tables and plots")
    parser.add_argument(
        "--archive", type=Path, metavar="DIR", help="also copy just enough to redraw them, a few kB a run"
    )
    parser.add_argument("--merge-versions", action="store_true", help="ignore edits to a script between its runs")
    args = parser.parse_args(argv)
    try:
        compare(args.folders, args.out, args.archive, args.merge_versions)
    except (ValueError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
