"""What made a run: its arguments, its functions, and the user's source files."""

import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch

from ... import secrets
from ...console import Warnings, say
from ...protocols import Run
from ...sources import is_local, local_sources, modules_named_by
from ..checkpoints.migration import is_comparable
from ..format import BOOKKEEPING, added_fields, changed_fields, digest, package_hash, package_sources, setting_hash
from ..stages import Extra
from ..supervision import Supervisor
from .functions import Describer, describe_functions, replaced_parts, users_files


def git_state(folder: Path) -> dict[str, object]:
    """Files that git does not track leave a tree clean: they are often the runs themselves."""
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "--untracked-files=no"]
    with suppress(OSError, subprocess.SubprocessError):
        lines = subprocess.run(command, cwd=folder, capture_output=True, timeout=10, check=True).stdout.splitlines()
        return {"git_commit": lines[0].split()[-1].decode(), "git_is_clean": all(x[:1] == b"#" for x in lines)}
    return {}


class Identity(Extra):
    """Completes config.json, and keeps the code in source/."""

    name = "identity"

    def __init__(self, run: Run, supervisor: Supervisor, script: Path, warn: Warnings) -> None:
        self.run = run
        self.functions = supervisor.functions
        args = run.agent.args
        self.sources = self.gather(script)
        main = Path(getattr(sys.modules["__main__"], "__file__", ""))
        code = {"script_hash": digest(self.sources[script.name]), "package_hash": package_hash(), "driver": None}
        if main.name in self.sources and main.name != script.name:
            code["driver"] = f"{main.name}@{digest(self.sources[main.name])[:8]}"
        others = {name: digest(x) for name, x in self.sources.items() if name not in (script.name, main.name)}
        code["source_hash"] = digest(sorted(others.values())) if others else None
        self.code = code  # for the summary
        self.has_changed = any(run.saved.get("config", {}).get(name, now) != now for name, now in code.items())

        described = supervisor.described | describe_functions({"on_iteration": run.on_iteration}, args)
        if replaced := replaced_parts(sys.modules[type(run).__init__.__module__]):
            described["replaced"] = f"{'+'.join(replaced)}@{digest(Describer(args)(replaced))[:8]}"
        self.config: dict = secrets.hide(run.config) | {"added_args": added_fields(args)}
        self.config["agent_module"] = type(run.agent).__module__
        if run.saved:
            self.note_changes(run.saved["config"], described, warn)
        else:
            versions = {module.__name__: str(module.__version__) for module in (torch, gym, np)}
            self.config |= described | {name: x for name, x in code.items() if x}
            self.config["versions"] = versions | {"python": sys.version.split()[0]}
            self.config |= git_state((main if code["driver"] else script).parent)
        names = [name for name in changed_fields(args) if name not in (*BOOKKEEPING, "env_id", "exp_name")]
        changes = [f"{name}={self.config[name]}" for name in names]
        self.config["label"] = " ".join([args.env_id, self.config["exp_name"], *changes])
        self.config["setting_id"] = setting_hash(self.config)

    def gather(self, script: Path) -> dict[str, bytes]:
        args = self.run.agent.args
        main = Path(getattr(sys.modules["__main__"], "__file__", ""))
        files = {script.name: script}
        if is_local(main) and main.name != "__main__.py":
            files[main.name] = main
        folders = [Path(x).absolute() for x in (*sys.path, ".") if "site-packages" not in x and ".zip" not in x]
        names = [module for _, module in modules_named_by(args.env_id, args.env_wrappers)]
        entry_point = getattr(gym.registry.get(args.env_id.rpartition(":")[2]), "entry_point", None)
        names += [entry_point.partition(":")[0]] if isinstance(entry_point, str) else []
        for file in sorted(users_files([*self.functions.values(), entry_point], args)):
            within = [file.absolute().relative_to(x) for x in folders if file.absolute().is_relative_to(x)]
            if not any(map(file.samefile, files.values())):
                shortest = min(within, key=lambda x: len(x.parts), default=Path(file.name))
                files[shortest.as_posix()] = file
        return local_sources(files, names, folders)

    def note_changes(self, before: dict, described: dict, warn: Warnings) -> None:
        config = self.config
        args = self.run.agent.args
        if self.has_changed:
            say(f"The code has changed since the run began. The original is in {self.run.dir / 'source'}.")
        now = described | {"env_kwargs": config["env_kwargs"]}  # which may differ only in a secret
        for name in ("env_fn", "model_fn", "agent_fn", "eval_env_fn", "replaced", "env_kwargs"):
            differs = now.get(name) != secrets.hide(before.get(name), name)
            is_given = name in now or name == "replaced"
            if differs and is_given and is_comparable(before, name):
                config["resumed_with"] = sorted({*config.get("resumed_with", ()), f"{name}={now.get(name)}"})
                warn(name, f"This {name} is not the one that the run began with, so benchmark.compare keeps it apart.")
        if before["total_timesteps"] != args.total_timesteps and getattr(args, "anneal_lr", False):
            config["extended_from"] = [*before.get("extended_from", ()), before["total_timesteps"]]
            say("The annealed rate jumps up to the schedule of the longer run, and falls to zero again.")

    def start(self) -> None:
        """At a resume too, in case a kill came first."""
        if self.has_changed or "package_hash" not in self.config:
            return
        for name, source in (self.sources | package_sources()).items():
            path = self.run.dir / "source" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            if not path.exists() or path.stat().st_size < len(source):
                path.write_bytes(source)
