"""PPO on several processes, GPUs or machines. It takes ppo_continuous.py's flags; the budget and --num-envs are totals.

Each rank collects from its own share of the envs. They average their gradients, and take every statistic over all of
their data, so all hold the same weights throughout. Rank 0 alone logs, evaluates and saves.

    torchrun --nproc-per-node 2 -m examples.ppo_distributed --env-id HalfCheetah-v5
"""

import copy
import os
import signal
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from datetime import timedelta
from functools import partial
from typing import TypeVar

import torch
import torch._dynamo  # if an optimiser imported it later, it would keep the group's threads, which abort at exit
import torch.distributed as dist
from gymnasium import Space
from torch import Tensor

import plainpg
import ppo_continuous as ppo
from plainpg import additions

Message = TypeVar("Message")
FUNCTIONS = ("env_fn", "model_fn", "eval_env_fn")
INEXACT = "the ranks after the first began fresh episodes, so that resume is not exact."
PATIENCE = timedelta(days=7)  # the others wait while rank 0 evaluates
Args = ppo.Args


def joined(x: Tensor) -> Tensor:
    """Every rank's rows, of which each may have another number."""
    sizes = [x.new_zeros(1, dtype=torch.long) for _ in range(dist.get_world_size())]
    dist.all_gather(sizes, x.new_full((1,), len(x), dtype=torch.long))
    parts = [x.new_zeros(int(max(map(int, sizes))), *x.shape[1:]) for _ in sizes]
    dist.all_gather(parts, torch.cat([x, parts[0][len(x) :]]))
    return torch.cat([part[: int(size)] for part, size in zip(parts, sizes, strict=True)])


@torch.compiler.disable  # a graph would keep the group's threads too, so --compile takes the loss alone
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

    def has_little_to_learn(self, steps: ppo.Batch) -> bool:
        return from_rank_0(super().has_little_to_learn(steps))

    def clip_gradients(self) -> Tensor:
        average([p.grad for group in self.all_groups() for p in group["params"] if p.grad is not None])
        return super().clip_gradients()

    def gradient_step(self, batch: ppo.Batch) -> ppo.Parts:
        parts = {name: x.float().clone() for name, x in super().gradient_step(batch).items()}
        average(list(parts.values()))  # so the KL stops every rank at the same epoch
        return parts


def from_rank_0(x: Message) -> Message:
    message = [x]
    dist.broadcast_object_list(message, 0)
    return message[0]


def collect(agent: ppo.Agent, envs: ppo.Envs) -> None:
    """This rank's rollout. Afterwards each rank knows the steps and the episodes of all."""
    start = agent.global_step
    envs.global_step = 0
    ppo.collect(agent, envs)
    shares: list = [None] * dist.get_world_size()
    dist.all_gather_object(shares, (envs.global_step, envs.ended))
    counts, episodes = zip(*shares, strict=True)
    agent.global_step = start + sum(counts)
    ended = [episode for own in episodes for episode in own]
    ended.sort(key=lambda episode: episode["step"])
    ended = [x | {"step": min(start + len(shares) * x["step"], agent.global_step)} for x in ended]
    envs.ended = ended if dist.get_rank() == 0 else []


def on_every_rank(on_iteration: Callable, agent: ppo.Agent, metrics: ppo.Metrics) -> None:
    """With rank 0's metrics, so that what it sets, such as a rate or an env's attribute, is set on all."""
    on_iteration(agent, from_rank_0(metrics))


def share_weights(agent: ppo.Agent) -> None:
    for x in (*agent.model.state_dict().values(), *agent.added.state_dict().values()):
        dist.broadcast(x, 0)
    for group, rate in zip(agent.all_groups(), from_rank_0([x["lr"] for x in agent.all_groups()]), strict=True):
        group["lr"] = rate


def train(given: Args, agent_fn: Callable = Agent, **own_functions: Callable) -> ppo.Agent:
    """It takes the script's `env_fn`, `model_fn`, `eval_env_fn` and `on_iteration` too."""
    rank = dist.get_rank()
    ranks = dist.get_world_size()
    functions = dict.fromkeys(FUNCTIONS) | own_functions
    functions["agent_fn"] = None if agent_fn is Agent else agent_fn  # it acts as the script's own, which opens the run
    own = functions.pop("on_iteration", None)
    on_iteration = own and partial(on_every_rank, own)
    with additions.supervise(given, functions) if rank == 0 else ExitStack() as cleanup:
        args, saved = from_rank_0(ppo.settle_args(given, functions) if rank == 0 else (given, {}))
        ppo.require(args.num_envs % ranks == 0, f"--num-envs must be a multiple of the {ranks} ranks.")
        args.cuda = dist.get_backend() == "nccl"
        args.device = None
        args.seed = ppo.derive_seed(args.seed, f"rank {rank}") if rank else args.seed  # for its envs and its actions
        share = copy.copy(args)
        share.num_envs //= ranks
        cleanup.enter_context(ppo.own_streams(ppo.derive_seed(args.seed, "globals")))
        envs = cleanup.enter_context(closing(ppo.make_envs(functions["env_fn"], share)))
        for name, value in (envs.fixed_args | {"num_envs": envs.num_envs * ranks, "env_id": share.env_id}).items():
            setattr(args, name, value)
        spaces = envs.observation_space, envs.action_space
        start_from = saved if rank == 0 or args.resume else {}
        agent = ppo.make_agent(spaces, args, functions | {"agent_fn": agent_fn}, start_from)
        agent.envs = envs
        share_weights(agent)
        run = ppo.Run(agent, functions, saved, on_iteration)
        run.config["ranks"] = ranks
        agent.run_dir = from_rank_0(run.dir)
        if rank == 0:
            if args.resume and ranks > 1 and agent.global_step < args.total_steps:
                run.progress.summary["warnings"].append(f"At step {agent.global_step}, {INEXACT}")
            run.start(cleanup)
        else:
            envs.reset([ppo.derive_seed(args.seed, f"env {i} {agent.global_step}") for i in range(envs.num_envs)])
            for number in (signal.SIGINT, signal.SIGTERM):  # it must go on until rank 0 has saved
                cleanup.callback(signal.signal, number, signal.signal(number, signal.SIG_IGN))
            if on_iteration and run.progress.to_evaluate:
                on_iteration(agent, {})

        while from_rank_0(agent.global_step < args.total_steps):
            if own:
                share_weights(agent)  # it may have drawn on a rank's own random numbers
            if args.anneal_lr:
                agent.anneal(agent.global_step / args.total_steps)
            collect(agent, envs)
            metrics = agent.update()
            if rank == 0:
                record(run, metrics)
            elif on_iteration:
                with suppress(plainpg.Stop):  # rank 0 decides
                    on_iteration(agent, {})
        if rank == 0:
            run.finish()
    return agent


def record(run: ppo.Run, metrics: ppo.Metrics) -> None:
    try:
        run.record(metrics)
    except (plainpg.Stop, SystemExit):
        from_rank_0(False)
        raise


def start(args: Args, **functions: Callable) -> ppo.Agent:
    ppo.require("RANK" in os.environ, "Start this with torchrun --nproc-per-node N -m examples.ppo_distributed.")
    ppo.require(not args.device or args.device == "cpu", "Each rank takes a GPU of its own. Give --cuda, not --device.")
    if on_gpus := args.cuda and torch.cuda.is_available():  # a resumed run needs --cuda again
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if on_gpus else "gloo", timeout=PATIENCE)
    agent = train(args, **functions)
    dist.destroy_process_group()  # not after an error: NCCL would wait for ranks that are waiting for this one
    return agent


if __name__ == "__main__":
    ppo.main(train=start)
