"""Saves a comparison as a report in Weights & Biases."""

import importlib.util
from collections import defaultdict

from plainpg.runs.checkpoints.migration import migrate
from plainpg.runs.format import FORMAT_VERSION

from ..logs.runs import Run
from ..logs.server import Server
from .groups import Group

LOSSES = ["policy_loss", "value_loss", "entropy", "approx_kl", "clipfrac", "explained_variance"]
# By source. CleanRL logs its evaluation by the episode's number, so that has no curve.
TRAINING = {"plainpg": "charts/episodic_return", "SB3": "rollout/ep_rew_mean", "CleanRL": "charts/episodic_return"}
EVALUATION = {"plainpg": "eval/return", "SB3": "eval/mean_reward"}


def check_installed() -> None:
    if not importlib.util.find_spec("wandb_workspaces"):
        raise ValueError("--wandb-report needs wandb-workspaces: pip install wandb-workspaces")


def address_of(run: Run, entity: str) -> str:
    """ENTITY/PROJECT/ID, or nothing for a run that is not in W&B. One from the disk may not know its entity."""
    config = run.config
    if run.in_wandb or not (run.source == "plainpg" and config.get("track")):
        return run.in_wandb
    place = {"entity": config.get("wandb_entity"), "project": config["wandb_project_name"], "id": config["run_id"]}
    if (checkpoint := run.path / "checkpoint.pt").exists():  # in a sweep, W&B chooses the project and the id
        place |= migrate(checkpoint, FORMAT_VERSION)["extras"].get("tracking", {}).get("place", {})
    return f"{place['entity'] or entity}/{place['project']}/{place['id']}"


def save_report(project: str, groups: list[Group], tables: str) -> str:
    """Gives its address. Each setting is a set of runs, named by their ids, so the panels pool what the table does."""
    import wandb_workspaces.reports.v2 as wr

    server = Server(project)
    entity, name = project.split("/")
    addresses = {id(run): address_of(run, entity) for group in groups for run in group.runs}

    def panel(title: str, x: str, metrics: set[str]) -> wr.LinePlot:
        band: dict = {"groupby_aggfunc": "mean", "groupby_rangefunc": "minmax"}
        return wr.LinePlot(title=title, x=x, y=[*sorted(metrics)], legend_template="${runsetName}", **band)

    def runsets(here: list[Group]) -> list[wr.Runset]:
        ids = defaultdict(list)
        for group in here:
            for address in filter(None, (addresses[id(run)] for run in group.runs)):
                owner, place, run_id = address.split("/")
                ids[group.label, owner, place].append(run_id)
        one_curve = ["config.exp_name"]  # which the runs of a setting share
        return [
            wr.Runset(owner, place, name=label, filters=f"ID in {x!r}", groupby=one_curve)
            for (label, owner, place), x in ids.items()
        ]

    def return_panels(sources: set[str]) -> list:
        training = {TRAINING[source] for source in sources}
        clock = "charts/train_seconds" if sources == {"plainpg"} else "RelativeTime(Process)"
        panels = [panel("Training return", "global_step", training), panel("Training return by time", clock, training)]
        if evaluation := {EVALUATION[source] for source in sources & EVALUATION.keys()}:
            panels.append(panel("Evaluation return", "global_step", evaluation))
        return panels

    returns: list = []
    losses: list = []
    for env_id in dict.fromkeys(group.env_id for group in groups):
        here = [group for group in groups if group.env_id == env_id]
        sources = {run.source for group in here for run in group.runs if addresses[id(run)]}
        if sources:
            returns += [wr.H2(env_id), wr.PanelGrid(runsets=runsets(here), panels=return_panels(sources))]
            each: list = [panel(x, "global_step", {f"losses/{x}"}) for x in LOSSES]
            losses += [wr.H2(env_id), wr.PanelGrid(runsets=runsets(here), panels=each)]
    if not returns:
        fix = "Train with --track, or name wandb:ENTITY/PROJECT."
        raise ValueError(f"--wandb-report: none of these runs is in W&B. {fix}")
    blocks: list = [wr.H1("Results"), wr.MarkdownBlock(tables), wr.H1("Returns"), *returns, wr.H1("Losses"), *losses]
    report = wr.Report(project=name, entity=entity, title="Comparison of runs", blocks=blocks)
    (address,) = server.stream(lambda api: iter([report.save().url]))
    return address
