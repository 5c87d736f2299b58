"""Saves a comparison as a report in Weights & Biases."""

import importlib.util
from collections import defaultdict

from ..logs.remote import asking
from ..logs.runs import Run
from .groups import Group

LOSSES = ["policy_loss", "value_loss", "entropy", "approx_kl", "clipfrac", "explained_variance"]
# By source: the names of its training return and of its evaluation.
RETURNS = {
    "SB3": ("rollout/ep_rew_mean", "eval/mean_reward"),
    "CleanRL": ("charts/episodic_return", "eval/episodic_return"),
}
OURS = ("charts/episodic_return", "eval/return")


def check_installed() -> None:
    if not importlib.util.find_spec("wandb_workspaces"):
        raise ValueError("--wandb-report needs wandb-workspaces: pip install wandb-workspaces")


def address_of(run: Run, entity: str) -> str:
    """ENTITY/PROJECT/ID, or nothing for a run that is not in W&B. One from the disk may not know its entity."""
    config = run.config
    if run.in_wandb or not (run.source == "plainpg" and config.get("track")):
        return run.in_wandb
    return f"{config.get('wandb_entity') or entity}/{config['wandb_project_name']}/{config['run_id']}"


def save_report(project: str, groups: list[Group], tables: str) -> str:
    """Gives its address. Each setting is a set of runs, named by their ids, so the panels pool what the table does."""
    import wandb_workspaces.reports.v2 as wr

    entity, _, name = project.partition("/")

    def panel(title: str, x: str, metrics: set[str]) -> wr.LinePlot:
        band: dict = {"groupby_aggfunc": "mean", "groupby_rangefunc": "minmax"}
        return wr.LinePlot(title=title, x=x, y=[*sorted(metrics)], legend_template="${runsetName}", **band)

    def runsets(here: list[Group]) -> list[wr.Runset]:
        ids = defaultdict(list)
        for group in here:
            for address in filter(None, (address_of(run, entity) for run in group.runs)):
                ids[group.label, *address.split("/")[:2]].append(address.split("/")[2])
        one_curve = ["config.exp_name"]  # which the runs of a setting share
        return [
            wr.Runset(owner, place, name=label, filters=f"ID in {x!r}", groupby=one_curve)
            for (label, owner, place), x in ids.items()
        ]

    returns: list = [wr.H1("Returns")]
    losses: list = [wr.H1("Losses")]
    for env_id in dict.fromkeys(group.env_id for group in groups):
        here = [group for group in groups if group.env_id == env_id]
        sources = {run.source for group in here for run in group.runs if address_of(run, entity)}
        if sources:
            training, evaluation = map(set, zip(*(RETURNS.get(x, OURS) for x in sources), strict=True))
            clock = "charts/train_seconds" if sources == {"plainpg"} else "RelativeTime(Process)"
            curves = [
                panel("Training return", "global_step", training),
                panel("Training return by time", clock, training),
            ]
            curves.append(panel("Evaluation return", "global_step", evaluation))
            returns += [wr.H2(env_id), wr.PanelGrid(runsets=runsets(here), panels=[*curves])]
            each = [panel(x, "global_step", {f"losses/{x}"}) for x in LOSSES]
            losses += [wr.H2(env_id), wr.PanelGrid(runsets=runsets(here), panels=[*each])]
    if len(returns) == 1:
        raise ValueError(
            "--wandb-report: none of these runs is in W&B. Train with --track, or name wandb:ENTITY/PROJECT."
        )
    with asking(project):
        blocks: list = [wr.H1("Results"), wr.MarkdownBlock(tables), *returns, *losses]
        return wr.Report(project=name, entity=entity, title="Comparison of runs", blocks=blocks).save().url
