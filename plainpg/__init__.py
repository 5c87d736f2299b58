"""Optional additions to a plainpg script. It holds no algorithm, and does nothing but at the calls that name it."""

from . import envs
from .cli.completing import complete_args
from .cli.evaluating import evaluate_saved
from .cli.ranges import check_args
from .cli.spellings import respell
from .compiling import compiled
from .envs.batches import flatten_batch, read_batched_info
from .envs.images import ImageEncoder
from .envs.making import call_and_wrap
from .envs.recorder import Recorder
from .envs.vector import batched
from .envs.workers import Workers
from .errors import Stop, UserError
from .runs.extras import extras
from .runs.fitting import check_fit, state_for
from .runs.guard import guarded
from .runs.migration import read_and_migrate
from .runs.packing import pack_other, unpack_other
from .runs.snapshots import restore_surroundings
from .runs.tracking import Tracker

__all__ = ["Stop", "UserError", "envs"]  # for users' programs
__all__ += ["check_args", "complete_args", "evaluate_saved", "respell"]  # the rest, for the scripts
__all__ += ["ImageEncoder", "Recorder", "Workers", "batched", "call_and_wrap", "flatten_batch", "read_batched_info"]
__all__ += ["Tracker", "check_fit", "compiled", "extras", "guarded", "read_and_migrate", "restore_surroundings"]
__all__ += ["pack_other", "state_for", "unpack_other"]
