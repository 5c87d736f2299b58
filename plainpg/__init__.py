"""Optional additions to a plainpg script. It holds no algorithm, and does nothing but at the calls that name it."""

from . import additions, envs
from .errors import Stop, UserError

__version__ = "0.3.0"
__all__ = ["Stop", "UserError", "additions", "envs"]


def __getattr__(name: str) -> object:
    if name in ("respell", "check_args", "read_and_migrate"):  # the first that such a script asks for
        fix = "Keep the package of that release beside it, or carry your edit to a new copy with `git merge-file`"
        raise UserError(f"This script is from before plainpg 0.2.0. {fix}, as CHANGELOG.md shows.")
    raise AttributeError(f"module 'plainpg' has no attribute '{name}'")
