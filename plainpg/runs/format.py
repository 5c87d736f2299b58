"""What any reader of a run directory must know."""

import hashlib
import json
from collections.abc import Mapping
from functools import cache
from pathlib import Path

FORMAT_VERSION = 3
# These say where and how a run is kept, not what it learns. Runs that differ in nothing else are one setting.
BOOKKEEPING = """seed run_dir run_id versions cuda device compile async_envs num_workers torch_deterministic save_model
    checkpoint_every log_every eval_every eval_episodes capture_video track wandb_project_name wandb_entity wandb_group
    log_info eval_envs resume init_from evaluate render undescribed added_args""".split()


def digest(x: object) -> str:
    return hashlib.sha256(x if isinstance(x, bytes) else json.dumps(x, sort_keys=True).encode()).hexdigest()


def setting_hash(config: Mapping[str, object]) -> str:
    """A run that could not describe all that its functions hold is a setting of its own."""
    setting = {key: value for key, value in config.items() if key not in BOOKKEEPING}
    return digest([setting, config["run_id"]] if config.get("undescribed") else setting)[:8]


@cache
def package_sources() -> dict[str, bytes]:
    """This package's code, by its path from the folder that holds the package."""
    root = Path(__file__).parents[2]
    return {path.relative_to(root).as_posix(): path.read_bytes() for path in sorted(root.glob("plainpg/**/*.py"))}


def package_hash() -> str:
    return digest(b"".join(package_sources().values()))
