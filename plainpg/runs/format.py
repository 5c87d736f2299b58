"""What any reader of a run directory must know."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import MISSING, asdict, fields
from functools import cache
from pathlib import Path

from ..protocols import Args

FORMAT_VERSION = 5
# These say where and how a run is kept, not what it learns. Runs that differ in nothing else are one setting.
BOOKKEEPING = """seed run_dir run_id versions cuda device compile async_envs num_workers torch_deterministic save_model
    checkpoint_every log_every eval_every eval_episodes capture_video track wandb_project_name wandb_entity wandb_group
    log_info eval_envs resume init_from evaluate render undescribed added_args typed label setting_id git_commit
    git_is_clean agent_module preset""".split()
# Saved weights mean nothing without these.
MODEL_ARGS = """actor_layers critic_layers shared_layers activation critic_norm norm_activation obs_encoding norm_obs
    action_limit""".split()
# With those two, these are all that the four scripts have. A copy or a subclass added any other.
OTHER_ARGS = """total_timesteps learning_rate critic_learning_rate optimizer anneal_lr num_envs num_steps gamma
    gae_lambda num_minibatches update_epochs recompute_advantages clip_coef clip_vloss target_kl norm_adv min_adv_std
    ent_coef vf_coef max_grad_norm baseline init_log_std norm_reward env_id env_kwargs env_wrappers max_episode_steps
    native_envs std_rate action_masks exp_name eval_deterministic freeze_obs_norm classic""".split()


def added_fields(args: Args) -> list[str]:
    return [name for name in asdict(args) if name not in (*BOOKKEEPING, *MODEL_ARGS, *OTHER_ARGS)]


def changed_fields(args: Args) -> list[str]:
    """From the defaults, or from those that --classic brought."""
    defaults = {x.name: x.default if x.default_factory is MISSING else x.default_factory() for x in fields(args)}
    defaults |= getattr(args, "preset", {})
    return [name for name, default in defaults.items() if getattr(args, name) != default]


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
