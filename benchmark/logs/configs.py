"""What other libraries record of a run's setting: in a W&B config, here or on the server, and in RL Zoo's files."""

import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import yaml

from plainpg.runs.format import digest
from plainpg.secrets import hide

ENV_KEYS = ("env_id", "gym_id", "env_name", "env")
# These are of one run, and not of its setting. So is any name that begins with _ or wandb_.
OF_ONE_RUN = """uuid command start_time num_timesteps tensorboard_log log_folder log_interval save_freq progress verbose
    num_threads ep_info_buffer ep_success_buffer rollout_buffer""".split()
ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
# A config shows only a function's name. For these, SB3 also logs the values that it gave.
SCHEDULES = {
    "learning_rate": "train/learning_rate",
    "lr_schedule": "train/learning_rate",
    "clip_range": "train/clip_range",
    "clip_range_vf": "train/clip_range_vf",
}


class Record(NamedTuple):
    config: dict
    run_id: str = ""  # in W&B


class Loader(yaml.SafeLoader):
    """The Zoo writes Python's own tags. What stands under one is read as plain data, and nothing is run."""


def as_plain(loader: Loader, tag: str, node: yaml.Node) -> object:
    if isinstance(node, yaml.SequenceNode):
        items = loader.construct_sequence(node, deep=True)
        return dict(items[0]) if tag.endswith("OrderedDict") else items
    if isinstance(node, yaml.MappingNode):
        return loader.construct_mapping(node, deep=True)
    return tag


Loader.add_multi_constructor("tag:yaml.org,2002:python/", as_plain)


def read_yaml(path: Path) -> dict:
    with suppress(OSError, ValueError, TypeError, IndexError, yaml.YAMLError):
        return dict(yaml.load(path.read_bytes(), Loader))
    return {}


def tracked_boards(root: Path) -> dict[Path, Record]:
    """By TensorBoard folder. W&B keeps each run's config in wandb/, beside a link to the logs that it has sent."""
    found = {}
    for place in (root, root.resolve().parent):
        for path in place.glob("wandb/*run-*-*/files/config.yaml"):
            config = {key: x.get("value") for key, x in read_yaml(path).items() if isinstance(x, dict)}
            run_id = path.parents[1].name.removeprefix("offline-").split("-", 2)[2]
            for link in path.parent.rglob("*tfevents*"):
                found[link.resolve().parent] = Record(config, run_id)
    return found


def zoo_record(folder: Path) -> Record | None:
    """For the folder in which the Zoo keeps a run's monitor files. It sends W&B the same."""
    for path in folder.glob("*/args.yml"):
        return Record(read_yaml(path) | {"saved_hyperparams": read_yaml(path.with_name("config.yml"))})
    return None


def setting_of(config: dict, series: dict[str, np.ndarray]) -> dict:
    """With `env_id` and `seed` only if they are known, and under `undescribed` whatever may differ unseen."""
    setting: dict = {}
    for key, x in hide(config).items():
        is_of_one_run = key in OF_ONE_RUN or key.startswith(("_", "wandb_"))
        if is_of_one_run or key in ENV_KEYS:
            continue
        setting[key] = x
        if ADDRESS.search(str(x)):
            setting[key] = ADDRESS.sub("", str(x))
            if (logged := SCHEDULES.get(key)) in series:
                setting[key] = f"schedule {digest([f'{y:.5g}' for y in series[logged][:, 2]])[:6]}"
            else:
                setting.setdefault("undescribed", []).append(f"{key} holds a function or an object")
    names = [config[key] for key in ENV_KEYS if isinstance(config.get(key), str)]
    for name in names:
        if not ADDRESS.search(name) and name != "None":  # WandbCallback gives the object
            setting.setdefault("env_id", name)
    if setting.get("seed") in (None, "None"):
        setting.pop("seed", None)
    if "algo" in setting:
        setting.setdefault("exp_name", setting["algo"])
    return setting
