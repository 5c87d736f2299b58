"""The start-up line, and progress: vital signs on the bar in a terminal, and plain lines elsewhere."""

import time

import numpy as np
from gymnasium import Space, spaces
from tqdm import tqdm

from ..console import digits, say
from ..envs.batched.vector import VectorEnvs
from ..observations.images import ImageEncoder, parts_of
from ..observations.spaces import leaves
from ..protocols import Agent, Metrics, Run
from .stages import Extra

VITAL_SIGNS = {"losses/entropy": "entropy", "losses/approx_kl": "KL", "losses/explained_variance": "explained variance"}
SECONDS_BETWEEN_LINES = 10


def reading(agent: Agent) -> str:
    """How the spaces were read. It names a Dict's keys, because Gymnasium may have sorted them."""
    space = agent.observation_space
    encoder = agent.encode
    keys = ", ".join(".".join(map(str, keys)) for keys, _ in leaves(space))
    observations = f"{type(space).__name__}{f'({keys})' if isinstance(space, spaces.Dict) else space.shape or ''}"
    parts = " + ".join(f"{'image' if part.is_image else 'flat'} {part.shape}" for part in parts_of(encoder))
    if encoder.standardised:
        parts += ", standardised"
    elif isinstance(encoder, ImageEncoder) and encoder.image:
        parts += f" / {encoder.image.brightest:g}"
    return f"{observations} as {parts} -> {read_actions(agent.action_space, agent)}"


def read_actions(space: Space, agent: Agent) -> str:
    if not isinstance(space, spaces.Box):
        return f"{space}{'' if agent.envs.masks() is None else ', masked'}"
    limit = getattr(agent.args, "action_limit", np.inf)
    unbounded = np.sum((space.low.astype(float) <= -limit) | (space.high.astype(float) >= limit))
    return f"Box{space.shape} scaled to its bounds" + (f" ({unbounded} unbounded)" if unbounded else "")


def declared_limit(agent: Agent) -> int | None:
    """The time limit of the training envs, if they say."""
    envs = agent.envs
    if agent.args.max_episode_steps:
        return agent.args.max_episode_steps
    return envs.limit if isinstance(envs, VectorEnvs) else envs.call("limit_in_steps")[0]


class Display(Extra):
    name = "display"

    def __init__(self, run: Run) -> None:
        self.run = run
        self.reading = reading(run.agent)
        self.printed = time.monotonic()

    def start(self) -> None:
        agent = self.run.agent
        args = self.run.agent.args
        size = sum(p.numel() for p in agent.model.parameters())
        parts = [f"{args.num_envs} x {args.env_id}", str(agent.device), self.reading, f"{size:,} parameters"]
        is_frozen = getattr(args, "freeze_obs_norm", False)
        if agent.encode.standardised and (is_frozen or args.init_from):
            parts.append("normaliser frozen" if is_frozen else "normaliser adapting (--freeze-obs-norm holds it)")
        say(" | ".join([*parts, f"{args.total_steps:,} steps", str(self.run.dir)]))
        if len(agent.encode.shape) == 3 and min(agent.encode.shape[1:]) >= 160:
            say("These look like raw frames, which learn slowly. Shrink them; for Atari, use examples/ppo_atari.py.")
        cap = agent.envs.step_cap
        if agent.envs.whole_episodes and not args.max_episode_steps and declared_limit(agent) in (None, cap):
            say(f"Episodes must end, so they are cut at a cap of {cap:,} steps, which --max-episode-steps sets.")

    def report(self, row: Metrics) -> None:
        if not row:
            return
        bar = self.run.bar
        step = self.run.agent.global_step
        total = self.run.agent.args.total_steps
        signs = [f"return {digits(row['charts/episodic_return_100'])}" if row["charts/episodes"] else "no episode yet"]
        signs += [f"{label} {row[name]:.3g}" for name, label in VITAL_SIGNS.items() if name in row]
        bar.set_postfix_str(", ".join(signs), refresh=False)
        if bar.disable and (time.monotonic() > self.printed + SECONDS_BETWEEN_LINES or step >= total):
            self.printed = time.monotonic()
            speed = row["charts/SPS"]
            left = tqdm.format_interval(max(0, total - step) / speed)
            say(f"step {step:,} of {total:,}: {', '.join(signs)}, {speed:,.0f} steps/s, {left} left")

    def state_dict(self) -> dict:
        return {"reading": self.reading}
