"""Rewrite the docs' tables and curves from the runs in benchmark/results. Run it in a clone."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import cast

import numpy as np

from .logs.own import read_archive
from .logs.runs import TRAINING
from .report import plots, stats
from .report.groups import Group, group_runs
from .report.tables import Row, as_markdown, with_radius
from .results.classic import CLEANRL
from .results.suite import SAME_BUDGET, UNTUNED

ROOT = Path(__file__).parents[1]
RESULTS = Path(__file__).with_name("results")
PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md"), RESULTS / "README.md"]
TABLE = re.compile(r"(<!-- results: ([\w-]+) -->\n).*?(<!-- end -->)", re.DOTALL)
SB3 = "SB3 PPO"
ZOO = "Zoo PPO"
PEERS = {SB3: "SB3's defaults", ZOO: "the Zoo's settings"}


def read_suite(name: str) -> list[Group]:
    """Each env is grouped alone, so that one can be run again with a later script.

    Seeds may be added with a later package, which holds no algorithm: the tests hold its runs equal to a lone script's.
    """
    runs = sorted(read_archive(RESULTS / f"{name}.jsonl", []), key=lambda run: run.config["seed"])
    for run in runs:
        if run.config.get("package_hash"):
            run.config["package_hash"] = "any"
    groups = []
    for env_id in sorted({run.config["env_id"] for run in runs}):
        groups += group_runs([run for run in runs if run.config["env_id"] == env_id], [])
    return groups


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
    for group, peers in ppo_sides(timed_groups()):
        env_id = group.env_id
        ours, mean = cast(tuple, plots.mean_curve(group, 1))
        theirs, goal = cast(tuple, plots.mean_curve(peers[SB3], 1))
        final = float(np.asarray(goal.value)[-1])
        reached = ours[np.asarray(mean.value) >= final]
        row = {"Env": env_id, "SB3's final training return": round(final), "SB3's seconds": round(theirs[-1])}
        yield row | {"Our seconds to reach it": round(reached[0]) if len(reached) else "never"}


def summarise(values: np.ndarray) -> str:
    if not len(values):
        return "not logged"
    mean, _, high = stats.mean(values)
    return with_radius(mean, high and high - mean)


def ppo_sides(groups: list[Group]) -> list[tuple[Group, dict[str, Group]]]:
    """Our PPO on each env, with the others that have run there."""
    sides = []
    for ours in (group for group in groups if group.label.startswith("ppo")):
        peers = {x.label: x for x in groups if x.env_id == ours.env_id and x.label in PEERS}
        sides.append((ours, peers))
    return sides


def side_by_side(groups: list[Group]) -> str:
    rows = []
    for ours, theirs in ppo_sides(groups):
        row = {"Env": ours.env_id, "Steps": ours.runs[0].config["total_timesteps"], "Ours": summarise(ours.scores)}
        for label, name in PEERS.items():
            absence = "it has none" if label == ZOO and ours.env_id in UNTUNED else "not run"
            row[name[0].upper() + name[1:]] = summarise(theirs[label].scores) if label in theirs else absence
        sides = [ours, *(theirs[label] for label in PEERS if label in theirs)]
        rows.append(row | {"Seeds of each": ", ".join(str(len(side.scores)) for side in sides)})
    return as_markdown(rows)


def chances(groups: list[Group]) -> str:
    """The probability of improvement over each peer, on the envs where both have enough seeds for an interval."""
    groups = [group for group in groups if len(group.scores) >= stats.MIN_SEEDS]
    contests = [(label, name, groups) for label, name in PEERS.items()]
    same_budget = [group for group in groups if group.env_id in SAME_BUDGET]
    contests.append((ZOO, "the Zoo's settings where it tuned them for our budget", same_budget))
    lines = []
    for label, name, among in contests:
        if pairs := [(x.scores, theirs[label].scores) for x, theirs in ppo_sides(among) if label in theirs]:
            chance, low, high = stats.probability_of_improvement([x for x, _ in pairs], [x for _, x in pairs])
            lines.append(f"- **{chance:.2f}** ({low:.2f} to {high:.2f}) against {name}, on {len(pairs)} envs.\n")
    return "".join(lines)


def fair_chance(groups: list[Group]) -> str:
    return chances(groups).splitlines(True)[-1].removeprefix("- ")


def beside_cleanrl(groups: list[Group]) -> str:
    rows = []
    for env_id, published in CLEANRL.items():
        row: Row = {"Env": env_id, "Steps": published.steps, "CleanRL's": published.train_return}
        for title, is_classic in {"--classic": True, "Our defaults": False}.items():
            found = [x for x in groups if x.env_id == env_id and bool(x.runs[0].preset) == is_classic]
            if len(found) > 1:
                raise ValueError(f"{title} on {env_id} has runs of {len(found)} settings. Delete the older ones.")
            returns = found[0].results("train_return") if found else np.empty(0)
            row[title] = f"{summarise(returns)} (n = {len(returns)})" if found else "not run"
        rows.append(row)
    return as_markdown(rows)


def table(name: str) -> str:
    if name == "time-to-return":
        return as_markdown(list(time_to_return_rows()))
    if name == "beside-cleanrl":
        return beside_cleanrl(read_suite("classic"))
    if name == "fair-chance-without-hopper":
        return fair_chance([group for group in read_suite("suite") if group.env_id != "Hopper-v5"])
    if summary := {"side-by-side": side_by_side, "chances": chances, "fair-chance": fair_chance}.get(name):
        return summary(read_suite("suite"))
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
    for path in PAGES:
        page = path.read_text("utf-8")
        path.write_text(with_tables(page), "utf-8")
        for name in re.findall(r"figures/([\w-]+)\.png\)", page):
            stem = ROOT / "docs/figures" / name
            is_timed = name == "beside-sb3"
            groups = timed_groups() if is_timed else read_suite(name)
            if groups:
                labels = sorted({group.label for group in groups}, key=str.casefold)
                with plots.styled():
                    plots.plot_curves(groups, labels, TRAINING, [False, True] if is_timed else [False], stem)
                stem.with_suffix(".pdf").unlink()


if __name__ == "__main__":
    main()
