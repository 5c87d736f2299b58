"""Export a run's policy, as ONNX or as a torch.export program: a batch of raw observations in, the env's actions out.

The file holds the normaliser and the action bounds, and takes any batch size.

    python -m examples.export runs/NAME policy.onnx    # or policy.pt2

    (actions,) = onnxruntime.InferenceSession("policy.onnx").run(None, {"obs": observations})
    actions = torch.export.load("policy.pt2").module()(observations)

A policy that learnt with masks also takes `mask`. A recurrent one also takes `memory`, which is zeros at an episode's
start, and also gives `next_memory`.

The run of a copy or a subclass is opened by your own program: the one in the working directory, if it is as it was, or
the one that --program names.
"""

import argparse
import ast
import importlib
import importlib.util
import sys
from hashlib import sha256
from pathlib import Path
from types import ModuleType
from typing import cast

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

import ppo_continuous as ppo
from examples.ppo_recurrent import Model as Recurrent
from plainpg.toolkit import assemble, count_options, leaves, map_arrays, migrate, parts_of, pick

SCRIPTS = ("pg_reinforce", "pg_a2c", "ppo_discrete", "ppo_continuous")
FUNCTIONS = ("model_fn", "agent_fn")


def options_of(agent: ppo.Agent) -> Tensor:
    return cast(Tensor, agent.model.head.options)


class Program(nn.Module):
    """What `agent.predict_batch` does, for a batch of any size. Parts that the actor does not see are zeros."""

    def __init__(self, agent: ppo.Agent, seen: spaces.Space) -> None:
        super().__init__()
        self.model = agent.model
        self.encoder = agent.encode
        self.seen = dict(leaves(seen))
        if agent.uses_masks:  # for each option of each choice, its place in a mask
            options = options_of(agent)
            self.places = nn.Buffer((options.flatten().cumsum(0) - 1).reshape(options.shape))

    def encode(self, obs: Tensor | dict) -> Tensor:
        size = cast(Tensor, pick(obs, next(iter(self.seen)))).shape[0]
        columns = []
        for part in parts_of(self.encoder):
            x = cast(Tensor, pick(obs, part.keys)) if part.keys in self.seen else torch.zeros(size, *part.shape)
            if part.keys in self.seen and part.is_image:
                x = x.movedim((part.axis + 1, part.axis + 2), (-2, -1))
            elif part.keys in self.seen and isinstance(part.space, spaces.Discrete | spaces.MultiDiscrete):
                ranges = zip(np.ravel(part.space.start).tolist(), count_options(part.space).flat, strict=True)
                codes = x.reshape(size, -1).split(1, 1)
                options = [torch.arange(start, start + int(count)) for start, count in ranges]
                x = torch.cat([code == each for code, each in zip(codes, options, strict=True)], 1)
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
    actor_keys = getattr(agent.args, "actor_keys", ())
    if isinstance(space, spaces.Dict) and actor_keys:
        space = spaces.Dict({key: space[key] for key in actor_keys})
    space.seed(0)
    samples = [space.sample() for _ in range(16)]
    obs = assemble(space, map(torch.tensor, parts_in(space, samples)))
    inputs: dict = {"obs": obs}
    if agent.uses_masks:
        inputs["mask"] = torch.ones(len(samples), int(options_of(agent).sum()), dtype=torch.bool)
    if is_recurrent := hasattr(agent.model, "unroll"):
        inputs["memory"] = torch.zeros(len(samples), cast(Recurrent, agent.model).memory_width)

    program = Program(agent, space).eval().requires_grad_(False)
    given = program(**inputs)[0] if is_recurrent else program(**inputs)
    expected = agent.predict_batch(samples, True, inputs.get("mask"), True)
    ours = [cast(Tensor, pick(given, keys)) for keys, _ in leaves(agent.action_space)]
    theirs = parts_in(agent.action_space, list(expected))
    is_same = all(np.allclose(x, y, atol=1e-4) for x, y in zip(ours, theirs, strict=True))
    owners = [kind for kind in type(agent).__mro__ if "policy" in vars(kind)]
    is_whole = is_same and len(owners) <= 1 + is_recurrent
    ppo.require(is_whole, "This agent's own `policy` or `Encoder` would be left out.")

    batch = torch.export.Dim("batch")
    shapes = map_arrays(lambda _: {0: batch}, inputs)
    if Path(path).suffix != ".onnx":
        return torch.export.save(torch.export.export(program, (obs,), without_obs(inputs), dynamic_shapes=shapes), path)
    names: dict = {"input_names": named("obs", space) + list(without_obs(inputs))}
    names["output_names"] = named("actions", agent.action_space) + ["next_memory"] * is_recurrent
    torch.onnx.export(
        program, (), path, kwargs=inputs, dynamic_shapes=shapes, external_data=False, verbose=False, **names
    )


def parts_in(space: spaces.Space, values: list) -> list[np.ndarray]:
    """A batch for each of the space's leaves."""
    return [np.array([pick(x, keys) for x in values]) for keys, _ in leaves(space)]


def without_obs(inputs: dict) -> dict:
    return {name: x for name, x in inputs.items() if name != "obs"}


def named(name: str, space: spaces.Space) -> list[str]:
    """ONNX has no dicts, so each part of a space has a name such as obs.camera."""
    return [".".join(map(str, (name, *keys))) for keys, _ in leaves(space)]


def import_program(path: Path) -> ModuleType:
    for node in ast.parse(path.read_bytes()).body:
        calls = [] if isinstance(node, ast.If | ast.FunctionDef | ast.ClassDef) else ast.walk(node)
        trains = any(isinstance(x, ast.Call) and ast.unparse(x.func).endswith(("main", "train")) for x in calls)
        ppo.require(not trains, f'{path} would train if it were imported. Put that under `if __name__ == "__main__":`.')
    sys.path.insert(0, str(path.resolve().parent))
    spec = importlib.util.spec_from_file_location(f"exported_{path.stem}", path)
    ppo.require(spec, f"{path} is not a Python file.")
    assert spec and spec.loader
    program = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = program
    spec.loader.exec_module(program)
    return program


def find_program(config: dict, algorithm: str, run: Path) -> ModuleType:
    """Nothing in the run's own folder is imported unasked, because it may have been downloaded."""
    name, _, start = (config.get("driver") or f"{config['script']}@{config.get('script_hash')}").partition("@")
    own = Path(Path(name).name)
    is_outside = not own.resolve().is_relative_to((run if run.is_dir() else run.parent).resolve())
    if (
        own.is_file()
        and is_outside
        and own.stem not in SCRIPTS
        and sha256(own.read_bytes()).hexdigest().startswith(start)
    ):
        return import_program(own)
    for stem in (config.get("agent_module", "").removeprefix("examples."), own.stem, config["exp_name"]):
        if "agent_fn" in config and stem in (path.stem for path in Path(__file__).parent.glob("*.py")):
            return importlib.import_module(f"examples.{stem}")
    ppo.require(algorithm in SCRIPTS, f"{algorithm} is a script of your own. Name it with --program.")
    return importlib.import_module(algorithm)


def load(run: Path, given: Path | None = None, device: str = "cpu") -> ppo.Agent:
    """The agent of a run of any script or example. `given` is the program that made it, if it cannot be found."""
    path = run / "checkpoint.pt" if run.is_dir() else run
    ppo.require(path.is_file(), f"{path} is missing. Give a run that has saved.")
    saved = migrate(path, ppo.FORMAT_VERSION)
    config = saved["config"]
    algorithm = saved["algorithm"]
    program = import_program(given) if given else find_program(config, algorithm, run)
    origins = [sys.modules.get(str(getattr(x, "__module__", None)), x) for x in vars(program).values()]
    script = next((x for x in (program, *origins) if getattr(x, "ALGORITHM", None) == algorithm), None)
    functions = {name: vars(program).get(config[name].partition("@")[0]) for name in FUNCTIONS if name in config}
    source = run / "source" / (config.get("driver") or config["script"]).partition("@")[0]
    fix = f"Name its program, such as {source}, with --program."
    ppo.require(script, f"{program.__name__} does not import {algorithm}. {fix}")
    for name in (name for name, x in functions.items() if x in (None, vars(script)["Agent"])):
        raise ppo.UserError(f"The run's {name} is not at the top level of {Path(str(program.__file__)).name}. {fix}")
    try:
        return cast(ModuleType, script).load(run, device=device, **functions)
    except ValueError as error:
        raise ppo.UserError(f"{str(error).partition(' Open the run')[0]} {fix}") from error


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=Path, help="a run's directory, or its best.pt")
    parser.add_argument("file", type=Path, help="such as policy.onnx or policy.pt2")
    parser.add_argument("--program", type=Path, help="your copy of a script, or the file that has your subclass")
    args = parser.parse_args(argv)
    if args.file.suffix not in (".onnx", ".pt2"):
        parser.error("the file's name must end in .onnx or .pt2")
    try:
        export(load(args.run, args.program), args.file)
    except (ValueError, OSError, ImportError, RuntimeError) as error:
        sys.exit(f"error: {error}")
    print(f"Wrote {args.file}")


if __name__ == "__main__":
    main()
