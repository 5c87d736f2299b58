"""Export a run's policy, as ONNX or as a torch.export program: a batch of raw observations in, the env's actions out.

The file holds the normaliser and the action bounds, and takes any batch size.

    python -m examples.export runs/NAME policy.onnx    # or policy.pt2

    (actions,) = onnxruntime.InferenceSession("policy.onnx").run(None, {"obs": observations})
    actions = torch.export.load("policy.pt2").module()(observations)

A policy that learnt with masks also takes `mask`. A recurrent one also takes `memory`, which is zeros at an episode's
start, and also gives `next_memory`. For a run that had a model_fn or an agent_fn of your own, call
`export(load(run, model_fn, agent_fn=agent_fn), path)` yourself.
"""

import argparse
import importlib
import sys
from pathlib import Path
from typing import cast

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

import ppo_continuous as ppo
from examples.ppo_recurrent import Model as Recurrent
from plainpg.envs.images import parts_of
from plainpg.envs.spaces import assemble, count_options, leaves, map_arrays, pick
from plainpg.runs.migration import migrate

SCRIPTS = ("pg_reinforce", "pg_a2c", "ppo_discrete", "ppo_continuous")


def options_of(agent: ppo.Agent) -> Tensor:
    return cast(Tensor, agent.model.head.options)


class Program(nn.Module):
    """What `agent.predict_batch` does, for a batch of any size. Parts that the actor does not see are zeros."""

    def __init__(self, agent: ppo.Agent, seen: spaces.Space) -> None:
        super().__init__()
        self.model, self.encoder, self.seen = agent.model, agent.encode, dict(leaves(seen))
        if agent.uses_masks:  # for each option of each choice, its place in a mask
            options = options_of(agent)
            self.places = nn.Buffer((options.flatten().cumsum(0) - 1).reshape(options.shape))

    def encode(self, obs: Tensor | dict) -> Tensor:
        size, columns = cast(Tensor, pick(obs, next(iter(self.seen)))).shape[0], []
        for part in parts_of(self.encoder):
            x = cast(Tensor, pick(obs, part.keys)) if part.keys in self.seen else torch.zeros(size, *part.shape)
            if part.keys in self.seen and part.is_image:
                x = x.movedim((part.axis + 1, part.axis + 2), (-2, -1))
            elif part.keys in self.seen and isinstance(part.space, spaces.Discrete | spaces.MultiDiscrete):
                ranges = zip(np.ravel(part.space.start).tolist(), count_options(part.space).flat, strict=True)
                codes = x.reshape(size, -1).split(1, 1)
                x = torch.cat(
                    [code == torch.arange(a, a + int(n)) for code, (a, n) in zip(codes, ranges, strict=True)], 1
                )
            columns.append(x.to(self.encoder.dtype).reshape(size, -1))
        return torch.cat(columns, 1).reshape(size, *self.encoder.shape)

    def forward(self, obs: Tensor | dict, mask: Tensor | None = None, memory: Tensor | None = None) -> object:
        if memory is None:
            policy = self.model.policy(self.encode(obs))
        else:
            outputs, next_memory = cast(Recurrent, self.model).unroll(self.encode(obs)[None], memory)
            policy = self.model.head(self.model.actor(outputs[0]))
        if mask is not None:
            policy = ppo.masked(policy, ppo.Batch(allowed=mask[:, self.places]))
        actions = self.model.head.to_env(policy.mode()).to(torch.device("cpu"))
        return actions if memory is None else (actions, next_memory)


def export(agent: ppo.Agent, path: str | Path) -> None:
    space = agent.observation_space
    if isinstance(space, spaces.Dict) and hasattr(agent.args, "actor_keys"):
        space = spaces.Dict({key: space[key] for key in agent.args.actor_keys})
    space.seed(0)
    samples = [space.sample() for _ in range(16)]
    obs = assemble(space, (torch.tensor(np.array([pick(x, keys) for x in samples])) for keys, _ in leaves(space)))
    inputs: dict = {"obs": obs}
    if agent.uses_masks:
        inputs["mask"] = torch.ones(len(samples), int(options_of(agent).sum()), dtype=torch.bool)
    if is_recurrent := hasattr(agent.model, "unroll"):
        inputs["memory"] = torch.zeros(len(samples), 2 * cast(Recurrent, agent.model).size)

    program = Program(agent, space).eval().requires_grad_(False)
    given = program(**inputs)[0] if is_recurrent else program(**inputs)
    expected = agent.predict_batch(samples, True, inputs.get("mask"), True)
    pairs: list = [(pick(given, keys), [pick(x, keys) for x in expected]) for keys, _ in leaves(agent.action_space)]
    is_same = all(np.allclose(ours, theirs, atol=1e-4) for ours, theirs in pairs)
    owners = [kind for kind in type(agent).__mro__ if "policy" in vars(kind)]
    ppo.require(
        is_same and len(owners) <= 1 + is_recurrent, "This agent's own `policy` or `Encoder` would be left out."
    )

    batch = torch.export.Dim("batch")
    shapes = map_arrays(lambda _: {0: batch}, inputs)
    if Path(path).suffix != ".onnx":
        return torch.export.save(torch.export.export(program, (obs,), without_obs(inputs), dynamic_shapes=shapes), path)
    names: dict = {"input_names": named("obs", space) + list(without_obs(inputs))}
    names["output_names"] = named("actions", agent.action_space) + ["next_memory"] * is_recurrent
    torch.onnx.export(
        program, (), path, kwargs=inputs, dynamic_shapes=shapes, external_data=False, verbose=False, **names
    )


def without_obs(inputs: dict) -> dict:
    return {name: x for name, x in inputs.items() if name != "obs"}


def named(name: str, space: spaces.Space) -> list[str]:
    """ONNX has no dicts, so each part of a space has a name such as obs.camera."""
    return [".".join(map(str, (name, *keys))) for keys, _ in leaves(space)]


def load(run: Path) -> ppo.Agent:
    """With the script that wrote the run, and the agent of the example that it came from, if it came from one."""
    saved = migrate(run / "checkpoint.pt" if run.is_dir() else run, ppo.FORMAT_VERSION)
    name, config, agent_fn = saved["algorithm"], saved["config"], None
    ppo.require(name in SCRIPTS, f"{name} is a script of your own. Pass its load(run) to export(), from Python.")
    examples = [path.stem for path in Path(__file__).parent.glob("ppo_*.py")]
    for origin in (config["exp_name"], config.get("driver", "").partition(".py@")[0]):
        if origin in examples and "agent_fn" in config:
            agent_fn = importlib.import_module(f"examples.{origin}").Agent
    return importlib.import_module(name).load(run, agent_fn=agent_fn)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=Path, help="a run's directory, or its best.pt")
    parser.add_argument("file", type=Path, help="such as policy.onnx or policy.pt2")
    args = parser.parse_args(argv)
    if args.file.suffix not in (".onnx", ".pt2"):
        parser.error("the file's name must end in .onnx or .pt2")
    try:
        export(load(args.run), args.file)
    except (ValueError, OSError, ImportError, RuntimeError) as error:
        sys.exit(f"error: {error}")
    print(f"Wrote {args.file}")


if __name__ == "__main__":
    main()
