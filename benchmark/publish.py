"""Rewrite the docs' tables and curves from the runs in benchmark/results. Run it in a clone."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from .logs.own import read_archive
from .logs.runs import TRAINING
from .report import plots, stats
from .report.groups import Group, group_runs
from .report.tables import Row, as_markdown, with_radius

ROOT, RESULTS = Path(__file__).parents[1], Path(__file__).with_name("results")
TABLE = re.compile(r"(<!-- results: ([\w-]+) -->\n).*?(<!-- end -->)", re.DOTALL)
SB3 = "SB3 PPO"


def read_suite(name: str) -> list[Group]:
    """Each env is grouped alone, so that one can be run again with a later script."""
    runs = sorted(read_archive(RESULTS / f"{name}.jsonl", []), key=lambda run: run.config["seed"])
    by_env = [[x for x in runs if x.config["env_id"] == env] for env in sorted({x.config["env_id"] for x in runs})]
    return [group for here in by_env for group in group_runs(here, [])]


def timed_groups() -> list[Group]:
    """The suite's envs that both sides have run, and whose speeds were measured in turns: those give the times."""
    speeds = json.loads((RESULTS / "speeds.json").read_text())
    groups = [group for group in read_suite("suite") if group.label in speeds.get(group.env_id, {})]
    for group in groups:
        for run in group.runs:
            run.series[TRAINING][:, 1] = run.series[TRAINING][:, 0] / speeds[group.env_id][group.label]
    return groups


def time_to_return_rows() -> Iterator[Row]:
    """When our mean curve first reaches the end of SB3's."""
    curves = {(x.env_id, x.label == SB3): curve for x in timed_groups() if (curve := plots.mean_curve(x, 1))}
    for env_id in dict.fromkeys(env_id for env_id, _ in curves):
        (ours, mean), (theirs, goal) = curves[env_id, False], curves[env_id, True]
        final = float(np.asarray(goal.value)[-1])
        reached = ours[np.asarray(mean.value) >= final]
        row = {"Env": env_id, "SB3's final training return": round(final), "SB3's seconds": round(theirs[-1])}
        yield row | {"Our seconds to reach it": round(reached[0]) if len(reached) else "never"}


def summarise(values: np.ndarray) -> str:
    mean, _, high = stats.mean(values)
    return with_radius(mean, high and high - mean)


def beside_sb3(groups: list[Group]) -> str:
    """A row for each env that both PPOs have run, and the probability of improvement over them all."""
    theirs = {x.env_id: x for x in groups if x.label == SB3}
    pairs = [(x, theirs[x.env_id]) for x in groups if x.label.startswith("ppo") and x.env_id in theirs]
    rows = []
    for ours, sb3 in pairs:
        row = {"Env": ours.env_id, "Steps": ours.runs[0].config["total_timesteps"]}
        row |= {"Evaluation: ours": summarise(ours.scores), "Evaluation: SB3": summarise(sb3.scores)}
        training = [summarise(x.results("train_return")) for x in (ours, sb3)]
        rows.append(row | {"Training: ours": training[0], "Training: SB3": training[1]})
    chance, low, high = stats.probability_of_improvement([x.scores for x, _ in pairs], [x.scores for _, x in pairs])
    interval = "" if low is None else f" ({low:.2f} to {high:.2f})"
    verdict = f"On one of these envs, a run of ours evaluates above one of SB3's with probability {chance:.2f}"
    return f"{as_markdown(rows)}\n{verdict}{interval}.\n"


def table(name: str) -> str:
    if name == "time-to-return":
        return as_markdown(list(time_to_return_rows()))
    if name == "beside-sb3":
        return beside_sb3(read_suite("suite"))
    rows = []
    for x in read_suite(name):
        row = {"Env": x.env_id.rpartition(":")[2], "Program": x.label, "Steps": x.runs[0].config["total_timesteps"]}
        row |= {"Evaluation return": summarise(x.scores), "Training return": summarise(x.results("train_return"))}
        each = "; ".join(f"{score:.0f}" if abs(score) >= 100 else f"{score:.3g}" for score in x.scores)
        rows.append(row | {"Each seed": each})
    return as_markdown(rows)


def with_tables(page: str) -> str:
    return TABLE.sub(lambda match: match[1] + table(match[2]) + match[3], page)


def main() -> None:
    for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        path.write_text(with_tables(page := path.read_text("utf-8")), "utf-8")
        for name in re.findall(r"figures/([\w-]+)\.png\)", page):
            stem, is_timed = ROOT / "docs/figures" / name, name == "beside-sb3"
            groups = timed_groups() if is_timed else read_suite(name)
            if groups:
                labels = sorted({group.label for group in groups}, key=str.casefold)
                plots.plot_curves(groups, labels, TRAINING, [False, True] if is_timed else [False], stem)
                stem.with_suffix(".pdf").unlink()


if __name__ == "__main__":
    main()
