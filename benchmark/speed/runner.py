"""What lets another library run as one of our scripts does: it takes our flags, and leaves a run directory."""

import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np


def evaluation_seed(seed: int) -> int:
    """The one that our scripts evaluate on."""
    return int(np.random.SeedSequence(seed, spawn_key=tuple(b"evaluation")).generate_state(1)[0])


def read_flags(argv: list[str]) -> dict:
    """Each is --name=value."""
    settings: dict = {"eval_episodes": 10}
    for name, _, text in (word.removeprefix("--").partition("=") for word in argv):
        settings[name.replace("-", "_")] = text
        with suppress(ValueError):
            settings[name.replace("-", "_")] = json.loads(text.lower())
    return settings


def write_run(folder: Path, settings: dict, train: Callable[[dict], dict]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(settings))
    (folder / "summary.json").write_text(json.dumps(train(settings)))
