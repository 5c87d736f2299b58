"""What the package adds to a script's evaluations: more figures, named envs, video, and best.pt."""

import copy
import itertools
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import torch

from ..console import digits, say
from ..envs import video
from ..errors import require
from ..protocols import Args, Envs, Metrics, Run
from .checkpoints.migration import migrate
from .checkpoints.restoring import undisturbed
from .format import FORMAT_VERSION
from .logs import details_of, mean_sums, success_rate
from .stages import Extra
from .supervision import Supervisor


class Tried(Exception):
    """Ends an evaluation that was only to show that it can begin."""


def for_summary(metrics: Metrics) -> dict[str, float | None]:
    names = [name for name in metrics if name.startswith("eval/") and name.endswith(("return", "return_sampled"))]
    return {name.replace("/", "_"): metrics.get(name) for name in [*names, "eval/stderr"]}


class Evaluator:
    """All of it goes through the script's own `Run.evaluate`."""

    def __init__(self, run: Run, supervisor: Supervisor) -> None:
        self.run = run
        self.agent = run.agent
        self.lender = supervisor.lender
        own: object = supervisor.functions["eval_env_fn"]
        self.named = {name: (run.eval_env_fn, kwargs) for name, kwargs in run.agent.args.eval_envs.items()}
        if isinstance(own, dict):
            self.named |= {name: (env_fn, {}) for name, env_fn in own.items()}

    def args_with(self, kwargs: dict) -> Args:
        args = copy.copy(self.agent.args)
        kwargs = dict(kwargs)
        args.env_id = kwargs.pop("env_id", args.env_id)
        if args.env_id == self.agent.args.env_id:  # another env would not take this one's
            kwargs = args.env_kwargs | kwargs
        args.env_kwargs = kwargs
        args.max_episode_steps = kwargs.get("max_episode_steps", args.max_episode_steps)
        return args

    def play(self, env_fn: Callable | None, kwargs: dict) -> float:
        return self.run.evaluate(env_fn, self.args_with(kwargs), self.agent.args.eval_deterministic)

    def describe(self, score: float, name: str = "") -> Metrics:
        """The figures of the latest evaluation, whose score was this. It prints them too."""
        envs = self.lender.latest
        episodes = envs.ended if envs else []
        returns = np.array([x["return"] for x in episodes])
        details = [details_of(x) for x in episodes]
        require(math.isfinite(score), f"NaN or infinite evaluation reward at step {self.agent.global_step}.")
        metrics = {"return": score}
        if len(returns) > 1 and math.isclose(returns.mean(), score):  # an edit may score them another way
            metrics["stderr"] = float(returns.std(ddof=1) / math.sqrt(len(returns)))
        result = " ± ".join(map(digits, metrics.values())) + f" over {len(episodes)} episodes"
        if (rate := success_rate(details)) is not None:
            metrics["success_rate"] = rate
            result = f"{result}, success rate {rate:.0%}"
        for key, x in mean_sums(details).items():
            metrics[f"episodic_{key}"] = x
            result = f"{result}, {key} {digits(x)}"
        cap = envs.step_cap if envs and not self.agent.args.max_episode_steps else 0
        if cut := sum(x["length"] == cap for x in episodes):
            say(f"{cut} evaluation episodes had not ended at the cap of {cap:,} steps. See --max-episode-steps.")
        say(f"step {self.agent.global_step:,}: {f'{name} ' if name else ''}evaluation return {result}")
        return {"/".join(filter(None, ["eval", name, key])): x for key, x in metrics.items()}

    def with_named(self, score: float) -> Metrics:
        metrics = self.describe(score)
        for name, given in self.named.items():
            metrics |= self.describe(self.play(*given), name)
        return metrics

    def score_all(self, sampled_too: bool) -> Metrics:
        run = self.run
        metrics = {}
        if sampled_too:
            metrics["eval/return_sampled"] = run.evaluate(run.eval_env_fn, self.agent.args, deterministic=False)
        shown = {"render_mode": "human"} if self.agent.args.render else {}
        return metrics | self.with_named(self.play(run.eval_env_fn, shown))

    def try_out(self) -> None:
        """One step of each env, to find what is wrong with it before anything is written."""

        def stop(envs: Envs) -> None:
            if next(steps):
                raise Tried

        for given in [(self.run.eval_env_fn, dict[str, object]()), *self.named.values()]:
            steps = itertools.count()
            with undisturbed(self.agent), self.lender.watching(stop), suppress(Tried):
                self.play(*given)

    def film(self, folder: Path) -> Path | None:
        """One episode. A failure is reported, and training goes on."""
        step = self.agent.global_step
        args = self.args_with({"render_mode": "rgb_array"})
        args.eval_episodes = 1
        path = folder / "videos" / f"step-{step:09d}.mp4"
        try:
            with video.Camera(path) as camera, self.lender.watching(camera.add_frame):
                self.run.evaluate(self.run.eval_env_fn, args, args.eval_deterministic)
        except Exception as error:
            say(f"No video at step {step:,}: {type(error).__name__}: {error}")
            return None
        return path


class Evaluations(Extra):
    name = "evaluations"

    def __init__(self, run: Run, evaluator: Evaluator) -> None:
        self.run = run
        self.evaluator = evaluator
        self.best = -math.inf
        args = run.agent.args
        self.summary: dict[str, float | None] = {"eval_stderr": None}
        self.clip: Path | None = None  # the latest, until W&B has had it
        if (best := run.dir / "best.pt").exists():  # it may be newer than the checkpoint
            self.best = migrate(best, FORMAT_VERSION)["extras"][self.name]["best"]
        self.is_borrowed = evaluator.lender.simulator is not None
        fix = "Use --evaluate with --env-kwargs, afterwards."
        require(not (self.is_borrowed and args.eval_envs), f"A simulator is made only once. {fix}")
        if (args.eval_episodes or args.capture_video) and not self.is_borrowed:
            evaluator.try_out()

    def start(self) -> None:
        if self.run.agent.global_step == 0 and not self.is_borrowed:
            self.film()

    @contextmanager
    def completing(self, metrics: Metrics) -> Iterator[None]:
        if "eval/return" not in metrics:
            yield
            return
        weights = self.run.agent.model.state_dict
        metrics |= self.evaluator.with_named(metrics["eval/return"])
        scored = [x.clone() for x in weights().values()]
        yield
        is_unchanged = all(map(torch.equal, scored, weights().values()))
        if not is_unchanged:  # the score must be that of the weights that are saved
            metrics |= self.evaluator.score_all(sampled_too="eval/return_sampled" in metrics)
        self.summary |= for_summary(metrics)
        if metrics["eval/return"] > self.best:  # before the checkpoint, so that no kill can come between them
            self.best = metrics["eval/return"]
            self.run.save("best.pt")

    def report(self, row: Metrics) -> None:
        if "eval/return" in row:
            self.film()

    def film(self) -> None:
        if self.run.agent.args.capture_video:
            began = time.perf_counter()
            clock = self.run.began
            self.clip = self.evaluator.film(self.run.dir)
            self.run.began = clock + time.perf_counter() - began

    def state_dict(self) -> dict:
        return {"best": self.best}
