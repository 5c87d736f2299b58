"""episodes.csv, and the metrics that a script does not log itself."""

import json
import math
import os
from contextlib import suppress

import numpy as np
from torch.utils.tensorboard import summary

from ..compiling import compilations
from ..envs.batched.simulators import Simulator
from ..envs.batched.vector import VectorEnvs
from ..envs.state.replay import SUMS
from ..errors import require
from ..protocols import Episode, Metrics, Run
from .stages import Extra

HEADER = "global_step,return,length"
# The scripts give these at every update, or else their absence means nothing.
USUAL_LOSSES = "policy_loss value_loss entropy grad_norm approx_kl old_approx_kl clipfrac explained_variance".split()
USUAL_CHARTS = "learning_rate policy_std epochs episodes episodic_return episodic_return_100".split()
USUAL_METRICS = {*(f"charts/{name}" for name in USUAL_CHARTS), *(f"losses/{name}" for name in USUAL_LOSSES)}
Details = tuple[int, float, dict[str, float]]  # an episode's length, its success or NaN, and its sums of --log-info


def details_of(episode: Episode) -> Details:
    info = episode["info"]
    success = math.nan
    for key in ("is_success", "success"):
        with suppress(KeyError, TypeError, ValueError):
            success = float(np.fmax(success, np.asarray(info[key], float).item()))
    return int(episode["length"]), success, info.get(SUMS, {})


def success_rate(details: list[Details]) -> float | None:
    successes = np.array([success for _, success, _ in details])
    return None if np.isnan(successes).all() else float(np.mean(successes > 0))


def mean_sums(details: list[Details]) -> dict[str, float]:
    """An episode without a key counts as 0, but a key that none has had has no mean."""
    means = {}
    for key in dict.fromkeys(key for *_, sums in details for key in sums):
        values = np.array([sums.get(key, math.nan) for *_, sums in details])
        if not np.isnan(values).all():
            means[key] = float(np.nan_to_num(values).mean())
    return means


def describe(returns: list[float], details: list[Details]) -> Metrics:
    if not (returns and details):
        return {}
    found = {"return_max": max(returns), "return_std": float(np.std(returns))}
    found["length"] = sum(length for length, *_ in details) / len(details)
    metrics = {f"charts/episodic_{name}": x for name, x in (found | mean_sums(details)).items()}
    rate = success_rate(details)
    return metrics if rate is None else metrics | {"charts/success_rate": rate}


class Logs(Extra):
    name = "logs"

    def __init__(self, run: Run, state: dict) -> None:
        self.run = run
        self.path = run.dir / "episodes.csv"
        self.compile_seconds = 0.0
        self.unlogged: list[Details] = state.get("unlogged", [])  # of the episodes since the last row
        self.described: Metrics = {}  # their metrics, kept for the updates in which no episode ends
        self.steady: dict[str, bool] = state.get("steady", {})  # whether each metric has come at every update
        text = self.path.read_text("utf-8-sig") if self.path.exists() else ""
        header, *self.lines = text.splitlines() or [HEADER]
        fix = "Put them back as they were, or move the file away."
        require(header.replace('"', "") == HEADER, f"{self.path} no longer has the columns {HEADER}. {fix}")

    def start(self) -> None:
        run = self.run
        step = self.run.agent.global_step
        rows = [line.replace('"', "").split(",") for line in self.lines[: run.progress.episodes]]
        kept = [",".join(row) for row in rows if len(row) == 3 and float(row[0]) <= step]
        run.write(self.path.name, "".join(f"{line}\n" for line in [HEADER, *kept]).encode())
        settings = {key: x if isinstance(x, int | float | str) else json.dumps(x) for key, x in run.config.items()}
        for record in summary.hparams(settings, {"eval/return": 0, "charts/episodic_return_100": 0}):
            run.board.file_writer.add_summary(record)  # type: ignore[attr-defined]

    def record(self, metrics: Metrics, episodes: list[Episode]) -> bool:
        has_news = self.has_occasional(metrics)
        if episodes:
            with self.path.open("ab") as file:
                file.write("".join(f"{x['step']},{x['return']},{x['length']}\n" for x in episodes).encode())
            self.unlogged += map(details_of, episodes)
        if episodes or not self.described:
            self.described = describe(self.run.progress.unlogged, self.unlogged)
        added = dict(self.described)
        envs = self.run.agent.envs
        if isinstance(envs, VectorEnvs) and isinstance(envs.env.unwrapped, Simulator):
            added |= envs.env.unwrapped.take_logs()
        metrics |= added | metrics  # the agent's own outrank ours
        if compilation := compilations.get(self.run.agent):
            self.run.began += compilation.seconds - self.compile_seconds  # off the training clock
            self.compile_seconds = compilation.seconds
        return has_news

    def has_occasional(self, metrics: Metrics) -> bool:
        """Whether an update gave a metric that the next may not, and which so cannot wait for the next row."""
        given = {name for name in metrics.keys() - USUAL_METRICS}
        occasional = not all(self.steady.get(name) for name in given)
        for name in self.steady.keys() | given:
            self.steady[name] = self.steady.get(name, True) and name in given
        return occasional

    def report(self, row: Metrics) -> None:
        if row:
            self.unlogged = []
            self.described = {}

    def state_dict(self) -> dict:
        if hasattr(self.run, "board"):  # the rows that a checkpoint counts on must reach the disk before it
            self.run.board.flush()
            for name in ("episodes.csv", "metrics.jsonl"):
                with (self.run.dir / name).open("ab") as file:
                    os.fsync(file.fileno())
        return {"unlogged": self.unlogged if self.run.progress.unlogged else [], "steady": self.steady}
