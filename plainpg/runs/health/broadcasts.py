"""A fault in an edited loss that torch lets pass: shapes that broadcast by mistake."""

from collections.abc import Callable

from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...console import Warnings

ARITHMETIC = {"add", "sub", "rsub", "mul", "div", "truediv", "min", "max", "minimum", "maximum", "mse_loss"}


class Broadcasts(TorchFunctionMode):
    """Within this, arithmetic with gradients on a (B, 1) and a (B,) is warned of."""

    def __init__(self, warn: Warnings) -> None:
        super().__init__()
        self.warn = warn

    def __torch_function__(self, func: Callable, types: object, args: tuple = (), kwargs: dict | None = None) -> object:
        if getattr(func, "__name__", "").strip("_") in ARITHMETIC:
            self.check([x for x in args[:2] if isinstance(x, Tensor)])
        return func(*args, **(kwargs or {}))

    def check(self, operands: list[Tensor]) -> None:
        if len(operands) == 2 and any(x.requires_grad for x in operands):
            short, long = sorted((tuple(x.shape) for x in operands), key=len)
            if len(short) == 1 and short[0] > 1 and long == (*short, 1):
                symptom = "In the loss, the shapes (B, 1) and (B,) broadcast to (B, B)"
                self.warn("broadcast", f"{symptom}, which pairs each sample with every other. Flatten the first.")
