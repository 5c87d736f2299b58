"""What the examples use of the package, and so what a copy of one may rely on.

Like `additions.py`, this is frozen: add to it, and never change it.
"""

from .envs.batched.simulators import CRITIC_GROUPS, actor_group
from .observations.images import parts_of
from .observations.spaces import assemble, count_options, leaves, map_arrays, pick
from .runs.checkpoints.migration import migrate
from .secrets import hide, without_secrets

__all__ = [
    "leaves",  # (space): the keys and the space of each part that is neither a Dict nor a Tuple
    "pick",  # (value, keys): that part of a value
    "assemble",  # (space, parts): a value, from one for each of the leaves
    "map_arrays",  # (function, value): the value, with the function applied to each of its arrays
    "count_options",  # (space): of each choice in a Discrete or a MultiDiscrete
    "parts_of",  # (encoder): how it reads each leaf, as `keys`, `space`, `shape`, `is_image`, `axis`, `num_features`
    "actor_group",  # (space, is_simulator): the key of the group of observations that an actor may see
    "CRITIC_GROUPS",  # the keys that simulators give to a critic's group
    "migrate",  # (path, version): a checkpoint of any release, in that format
    "hide",  # (value): the value, with a stand-in for each secret
    "without_secrets",  # (argv): a command line, less each flag that holds a secret
]
