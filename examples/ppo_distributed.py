"""PPO on several processes, GPUs or machines. It takes ppo_continuous.py's flags; the budget and --num-envs are totals.

Each rank collects from its own share of the envs. They average their gradients, and take every statistic over all of
their data, so all hold the same weights throughout. Rank 0 alone logs, evaluates and saves.

    torchrun --nproc-per-node 2 -m examples.ppo_distributed --env-id HalfCheetah-v5
"""

import os
import signal
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import torch
import torch.distributed as dist
from gymnasium import Space
from torch import Tensor

import plainpg
import ppo_continuous as ppo

Message = TypeVar("Message")
FUNCTIONS = ("env_fn", "model_fn", "eval_env_fn")
INEXACT = "the ranks after the first began fresh episodes, so that resume is not exact."


@dataclass
class Args(ppo.Args):
    exp_name: str = "ppo_distributed"  # names the run
    ranks = 1  # no flag. In a rank's own copy it is their number, and `num_envs` is that rank's share.

    @property
    def batch_size(self) -> int:
        return self.ranks * self.num_envs * self.num_steps


def joined(x: Tensor) -> Tensor:
    """Every rank's rows, of which each may have another number."""
    sizes = [x.new_zeros(1, dtype=torch.long) for _ in range(dist.get_world_size())]
    dist.all_gather(sizes, x.new_full((1,), len(x), dtype=torch.long))
    parts = [x.new_zeros(int(max(map(int, sizes))), *x.shape[1:]) for _ in sizes]
    dist.all_gather(parts, torch.cat([x, parts[0][len(x) :]]))
    return torch.cat([part[: int(size)] for part, size in zip(parts, sizes, strict=True)])


def average(tensors: list[Tensor]) -> None:
    """Over the ranks, in place, in one message."""
    flat = torch.cat([x.flatten() for x in tensors])
    dist.all_reduce(flat)
    for x, total in zip(tensors, flat.split([x.numel() for x in tensors]), strict=True):
        x.copy_(total.view_as(x) / dist.get_world_size())


def update_with_all(normaliser: ppo.Normaliser, x: Tensor) -> None:
    ppo.Normaliser.update(normaliser, joined(x))


class Agent(ppo.Agent):
    def __init__(self, observation_space: Space, action_space: Space, args: Args, model: ppo.ActorCritic | None = None):
        super().__init__(observation_space, action_space, args, model)
        for module in self.model.modules():
            if isinstance(module, ppo.Normaliser):
                module.update = partial(update_with_all, module)  # type: ignore[method-assign]

    def store(self, step: ppo.Batch, infos: ppo.Extra) -> None:
        self.global_step += (dist.get_world_size() - 1) * len(step.obs)  # the others' steps, until they are counted
        super().store(step, infos)

    def estimate(self, steps: ppo.Batch, value: Tensor) -> None:
        super().estimate(steps, value)
        if self.args.norm_adv:
            advantage = steps.target - value
            std, mean = torch.std_mean(joined(advantage[steps.live]), correction=0)
            steps.advantage = (advantage - mean) / (std + 1e-8)

    def clip_gradients(self) -> Tensor:
        average([p.grad for group in self.optimizer.param_groups for p in group["params"] if p.grad is not None])
        return super().clip_gradients()

    def gradient_step(self, batch: ppo.Batch) -> dict[str, Tensor]:
        parts = {name: x.float().clone() for name, x in super().gradient_step(batch).items()}
        average(list(parts.values()))  # so the KL stops every rank at the same epoch
        return parts


class Run(ppo.Run):
    def save(self, name: str) -> None:
        self.config |= {"num_envs": self.args.num_envs * dist.get_world_size(), "ranks": dist.get_world_size()}
        super().save(name)


def from_rank_0(x: Message) -> Message:
    dist.broadcast_object_list(message := [x], 0)
    return message[0]


def collect(agent: ppo.Agent, envs: ppo.Envs) -> None:
    """This rank's rollout. Afterwards each rank knows the steps and the episodes of all."""
    start, envs.global_step = agent.global_step, 0
    ppo.collect(agent, envs)
    dist.all_gather_object(shares := [None] * dist.get_world_size(), (envs.global_step, envs.ended))
    counts, episodes = zip(*shares, strict=True)
    agent.global_step = start + sum(counts)
    ended = sorted((episode for own in episodes for episode in own), key=lambda episode: episode["step"])
    ended = [x | {"step": min(start + len(shares) * x["step"], agent.global_step)} for x in ended]
    envs.ended = ended if dist.get_rank() == 0 else []


def train(given: Args, agent_fn: Callable = Agent, **own_functions: Callable) -> ppo.Agent:
    """It takes the script's `env_fn`, `model_fn`, `eval_env_fn` and `on_iteration` too."""
    rank, ranks, functions = dist.get_rank(), dist.get_world_size(), dict.fromkeys(FUNCTIONS) | own_functions
    functions["agent_fn"] = None if agent_fn is Agent else agent_fn  # it acts as the script's own, which opens the run
    on_iteration = functions.pop("on_iteration", None)
    with plainpg.guarded(given) if rank == 0 else ExitStack() as cleanup:
        args, saved = from_rank_0(ppo.settle_args(given, functions) if rank == 0 else (given, {}))
        ppo.require(args.num_envs % ranks == 0, f"--num-envs must be a multiple of the {ranks} ranks.")
        args.cuda, args.device = dist.get_backend() == "nccl", None
        vars(args).update(num_envs=args.num_envs // ranks, ranks=ranks)
        args.seed = ppo.derive_seed(args.seed, f"rank {rank}") if rank else args.seed  # for its envs and its actions
        cleanup.enter_context(ppo.own_streams(ppo.derive_seed(args.seed, "globals"), torch.device("cpu")))
        envs = cleanup.enter_context(closing(ppo.make_envs(functions["env_fn"], args)))
        agent = ppo.make_agent(args, functions | {"agent_fn": agent_fn}, saved, envs)
        for x in (*agent.model.state_dict().values(), *agent.added.state_dict().values()):
            dist.broadcast(x, 0)
        if rank == 0:
            run = Run(agent, functions | {"on_iteration": on_iteration}, saved if args.resume else {}, cleanup)
            if args.resume and ranks > 1 and agent.global_step < args.total_steps:
                run.progress.summary["warnings"].append(f"At step {agent.global_step}, {INEXACT}")
        else:
            envs.reset([ppo.derive_seed(args.seed, f"env {i} {agent.global_step}") for i in range(args.num_envs)])
            agent.starting = torch.ones(args.num_envs, dtype=torch.bool)
            for number in (signal.SIGINT, signal.SIGTERM):  # it must go on until rank 0 has saved
                cleanup.callback(signal.signal, number, signal.signal(number, signal.SIG_IGN))

        while from_rank_0(agent.global_step < args.total_steps):
            if args.anneal_lr:
                agent.anneal(agent.global_step / args.total_steps)
            collect(agent, envs)
            metrics = agent.update()
            try:
                if rank == 0:
                    run.record(metrics)
            except (plainpg.Stop, SystemExit):
                from_rank_0(False)
                raise
        if rank == 0:
            run.finish()
    return agent


def start(args: Args, **functions: Callable) -> ppo.Agent:
    ppo.require("RANK" in os.environ, "Start this with torchrun --nproc-per-node N -m examples.ppo_distributed.")
    ppo.require(not args.device or args.device == "cpu", "Each rank takes a GPU of its own. Give --cuda, not --device.")
    if on_gpus := args.cuda and torch.cuda.is_available():  # a resumed run needs --cuda again
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if on_gpus else "gloo")
    try:
        return train(args, **functions)
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    ppo.main(args_type=Args, train=start)
