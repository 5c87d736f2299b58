"""One addition to a script's `Run`."""

from typing import ClassVar

from ..protocols import Episode, Metrics


class Extra:
    """`Extras` calls these in this order. Each is made before anything is written."""

    name: ClassVar[str]  # of its state in a checkpoint

    def start(self) -> None:
        """Once the directory has its first checkpoint."""

    def record(self, metrics: Metrics, episodes: list[Episode]) -> bool:
        """After each update. It may add metrics, and says whether they need a row now."""
        return False

    def report(self, row: Metrics) -> None:
        """After evaluating, logging and saving. The row is empty if none was due."""

    def state_dict(self) -> dict:
        return {}
