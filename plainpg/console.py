"""What a run prints."""

import sys
from functools import cache

from tqdm import tqdm


def say(message: str) -> None:
    tqdm.write(message)  # keeps clear of the progress bar
    sys.stdout.flush()


say_once = cache(say)  # each run clears it as it starts


def digits(x: float) -> str:
    return f"{x:.3g}" if 0 < abs(x) < 0.01 else f"{x:,.2f}"


class Warnings:
    """Prints each kind of warning once, and keeps it for the run's summary."""

    def __init__(self, messages: list[str], kinds: list[str]) -> None:
        self.messages = messages
        self.kinds = kinds

    def __call__(self, kind: str, message: str) -> None:
        if kind not in self.kinds:
            self.kinds.append(kind)
            self.messages.append(message)
            say(f"warning: {message}")
