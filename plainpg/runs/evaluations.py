"""What the package adds to a script's evaluations: more figures, named envs, video, and best.pt."""

import copy
import math
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv, VectorWrapper

from ..console import digits, say
from ..envs import video
from ..envs.making import Prepared
from ..envs.recorder import Recorder
from ..envs.simulators import Simulator
from ..envs.vector import STEP_CAP, VectorEnvs, batched
from ..errors import require
from ..protocols import Agent, AnyEnv, Args, Episode, Evaluate, Extra, Functions, Metrics, NewEnv, Run
from ..randomness import derive_seed, separate_streams
from .logs import details_of, mean_sums, success_rate
from .migration import read_and_migrate


def lent(env: AnyEnv) -> AnyEnv:
    """The env, but for its `close`."""

    class Lent(VectorWrapper if isinstance(env, VectorEnv) else gym.Wrapper):  # type: ignore[misc]
        def close(self, **options: object) -> None:
            pass

    return Lent(env)


def is_kept(env: AnyEnv) -> bool:
    """A native vector env can be slow to make, and has no wrappers whose reset may not undo an evaluation."""
    return isinstance(env, VectorEnv) and not isinstance(env.unwrapped, SyncVectorEnv | AsyncVectorEnv)


class Renewed(Prepared):
    """Gives each evaluation a new env, as --evaluate has; or the last one again, if no other can be made."""

    def __init__(self, make: Callable[[], AnyEnv], simulator: VectorEnv | None = None) -> None:
        self.make, self.env, self.is_borrowed = make, simulator or make(), bool(simulator)
        self.is_used = False

    def __call__(self) -> AnyEnv:
        if self.is_used and not is_kept(used := self.env):
            with suppress(Exception):
                self.env = self.make()
            if self.env.unwrapped is not used.unwrapped:
                used.close()
        self.is_used = True
        return lent(self.env)

    def close(self) -> None:
        if not self.is_borrowed:
            self.env.close()


def for_summary(metrics: Metrics) -> dict[str, float | None]:
    names = [name for name in metrics if name.startswith("eval/") and name.endswith(("return", "return_sampled"))]
    return {name.replace("/", "_"): metrics.get(name) for name in [*names, "eval/stderr"]}


class Evaluator:
    """Plays with the script's own `evaluate`, on its own `new_env`, always from the same seed."""

    def __init__(self, agent: Agent, functions: Functions, new_env: NewEnv, evaluate: Evaluate) -> None:
        self.agent, self.new_env, self.evaluate, args = agent, new_env, evaluate, agent.args
        self.seed, own = derive_seed(args.seed, "evaluation"), functions["eval_env_fn"]
        named: dict[str, Callable] = own if isinstance(own, dict) else {}
        self.env_fn = functions["env_fn"] if isinstance(own, dict) else own or functions["env_fn"]
        self.named = {name: (self.env_fn, kwargs) for name, kwargs in args.eval_envs.items()}
        self.named |= {name: (env_fn, {}) for name, env_fn in named.items()}
        envs = agent.envs  # a simulator that holds its envs in tensors is made only once
        self.is_borrowed = isinstance(envs, VectorEnvs) and envs.has_tensors and self.env_fn is functions["env_fn"]
        shown = {"render_mode": "human"} if args.render else {}
        self.main = Renewed(
            lambda: self.make(self.env_fn, shown), getattr(envs, "env", None) if self.is_borrowed else None
        )

    def make(self, env_fn: Callable | None, kwargs: dict) -> AnyEnv:
        args: Args = copy.copy(self.agent.args)
        args.env_kwargs = args.env_kwargs | kwargs
        return self.new_env(env_fn, args, False)

    @contextmanager
    def env_that_renders(self) -> Iterator[AnyEnv]:
        with separate_streams(self.seed, self.agent.device):
            is_made = self.is_borrowed or isinstance(self.main.env.unwrapped, Simulator)
            with closing(self.main() if is_made else self.make(self.env_fn, {"render_mode": "rgb_array"})) as env:
                yield env

    def play(self, env: AnyEnv, episodes: int, deterministic: bool = True) -> list[float]:
        deterministic = deterministic and self.agent.args.eval_deterministic
        return self.evaluate(self.agent, env, episodes, self.seed, deterministic)

    def describe(self, mean: float, name: str = "") -> Metrics:
        """The figures of the latest evaluation, whose mean return was this. It prints them too."""
        episodes: list[Episode] = getattr(self.agent.latest, "episodes", [])
        returns, details = np.array([x["return"] for x in episodes]), [details_of(x) for x in episodes]
        require(math.isfinite(mean), f"NaN or infinite evaluation reward at step {self.agent.global_step}.")
        metrics = {"return": float(mean)}
        if len(returns) > 1 and math.isclose(returns.mean(), mean):  # an edit may score them another way
            metrics["stderr"] = float(returns.std(ddof=1) / math.sqrt(len(returns)))
        result = " ± ".join(map(digits, metrics.values())) + f" over {self.agent.args.eval_episodes} episodes"
        if (rate := success_rate(details)) is not None:
            metrics["success_rate"], result = rate, f"{result}, success rate {rate:.0%}"
        for key, x in mean_sums(details).items():
            metrics[f"episodic_{key}"], result = x, f"{result}, {key} {digits(x)}"
        if not self.agent.args.max_episode_steps and (cut := sum(x["length"] == STEP_CAP for x in episodes)):
            say(f"{cut} evaluation episodes had not ended at the cap of {STEP_CAP:,} steps. See --max-episode-steps.")
        say(f"step {self.agent.global_step:,}: {f'{name} ' if name else ''}evaluation return {result}")
        return {"/".join(filter(None, ["eval", name, key])): x for key, x in metrics.items()}

    def score_named(self) -> Metrics:
        metrics: Metrics = {}
        for name, given in self.named.items():
            with separate_streams(self.seed, self.agent.device), closing(self.make(*given)) as env:
                metrics |= self.describe(float(np.mean(self.play(env, self.agent.args.eval_episodes))), name)
        return metrics

    def score_all(self, sampled_too: bool) -> Metrics:
        """For --evaluate."""
        episodes = self.agent.args.eval_episodes
        metrics = self.describe(float(np.mean(self.play(self.main(), episodes))))
        if sampled_too:
            metrics["eval/return_sampled"] = float(np.mean(self.play(self.main(), episodes, deterministic=False)))
        return metrics | self.score_named()

    def try_out(self, env: AnyEnv) -> None:
        """One step, to find what is wrong with an env before anything is written."""
        agent = self.agent
        envs = batched(env, agent.args, 1) if isinstance(env, VectorEnv) else Recorder(env, agent.args)
        fits = (envs.observation_space, envs.action_space) == (agent.observation_space, agent.action_space)
        require(fits, "The evaluation env's spaces or their bounds are not those of the training envs.")
        if isinstance(envs, Recorder):
            obs, _ = envs.reset(seed=self.seed)
            if agent.envs.masks() is None:  # we would not know which action is legal
                envs.step(agent.predict_batch([obs], True, None, [True])[0])

    def close(self) -> None:
        self.main.close()


class Evaluations(Extra):
    name = "evaluations"

    def __init__(self, run: Run, evaluator: Evaluator) -> None:
        self.run, self.evaluator, self.best = run, evaluator, -math.inf
        if (best := run.dir / "best.pt").exists():  # it may be newer than the checkpoint
            self.best = read_and_migrate(best)["extras"][self.name]["best"]
        run.functions["eval_env_fn"] = evaluator.main
        if evaluator.is_borrowed:
            require(
                not run.args.eval_envs, "A simulator is made only once. Use --evaluate with --env-kwargs, afterwards."
            )
            run.args.eval_every = 0  # an evaluation would end the episodes that training is in

    def start(self) -> None:
        if self.run.agent.global_step == 0 and not self.evaluator.is_borrowed:
            self.film()

    def record(self, metrics: Metrics, episodes: list[Episode]) -> bool:
        if "eval/return" in metrics:
            metrics |= self.complete(metrics)
        return False

    def complete(self, metrics: Metrics) -> Metrics:
        with self.off_the_clock():
            metrics = metrics | self.evaluator.describe(metrics["eval/return"]) | self.evaluator.score_named()
        self.run.progress.summary |= for_summary(metrics)
        return metrics

    def report(self, row: Metrics) -> None:
        if "eval/return" in row:
            if row["eval/return"] > self.best:
                self.best = row["eval/return"]
                self.run.save("best.pt")
            self.film()

    def film(self) -> None:
        if self.run.args.capture_video:
            self.run.save("checkpoint.pt")  # a graphics driver can take the process down with it
            with self.off_the_clock():
                path = video.record(self.evaluator, self.run.dir)
            if path and (tracker := getattr(self.run, "wandb", None)):
                tracker.add_video(path)

    @contextmanager
    def off_the_clock(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.run.began += time.perf_counter() - began

    def state_dict(self) -> dict:
        return {"best": self.best}
