"""Keeps passwords and tokens out of all that a run writes or sends."""

import re
from typing import TypeVar, cast

from ..errors import require
from ..protocols import Args

HIDDEN = "<secret>"
NAMES = (
    r"(token|secret|passw(or)?d|passphrase|credential|authorization|auth|(api|access|secret|private|license).?key)s?"
)
Plain = TypeVar("Plain")


def is_secret_name(name: object) -> bool:
    return bool(re.search(f"(?i){NAMES}$", str(name)))


def hide(x: Plain, is_secret: bool = False) -> Plain:
    """With HIDDEN for each text under such a name, at any depth."""
    if isinstance(x, dict):
        return cast(Plain, {key: hide(value, is_secret or is_secret_name(key)) for key, value in x.items()})
    if isinstance(x, list | tuple):
        return cast(Plain, type(x)(hide(item, is_secret) for item in x))
    return cast(Plain, HIDDEN) if is_secret and isinstance(x, str) else x


def holds_secret(text: str) -> bool:
    """As JSON or Python would write one."""
    return bool(re.search(rf"""(?i){NAMES}['"]?\s*[=:][\s\[({{]*['"]""", text))


def without_secrets(argv: list[str]) -> list[str]:
    """A command line, less each flag whose value holds one."""
    values = [i for i, word in enumerate(argv) if holds_secret(word)]
    left_out = {*values, *(i - 1 for i in values if not argv[i].startswith("--"))}
    return [word for i, word in enumerate(argv) if i not in left_out]


def check_wrappers(args: Args) -> None:
    fix = "Have the wrapper read its secret from os.environ."
    require(not any(map(holds_secret, args.env_wrappers)), f"--env-wrappers is saved as it is typed. {fix}")
