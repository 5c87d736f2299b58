"""Keeps passwords and tokens out of all that a run writes or sends."""

import hashlib
import re
from collections.abc import Iterator
from functools import cache
from typing import TypeVar, cast

from .errors import require

HIDDEN = "<secret"  # how each stand-in begins
NAMES = (
    r"(token|secret|passw(or)?d|passphrase|credential|authorization|auth|(api|access|secret|private|license).?key)s?"
)
IN_URL = r"://[^/\s:@]*:([^\s@]+)@"
Plain = TypeVar("Plain")


def is_secret(name: object, x: object) -> bool:
    """A number under a name such as max_tokens is a count."""
    if isinstance(x, bool) or not isinstance(x, str | int | float):
        return False
    is_count = not isinstance(x, str) and str(name).lower().endswith("tokens")
    return bool(re.search(f"(?i){NAMES}$", str(name)) and not is_count or re.search(IN_URL, str(x)))


@cache
def stand_in(text: str) -> str:
    """Equal for equal values, so that a setting that was taken for a secret still tells runs apart."""
    return f"{HIDDEN} {hashlib.scrypt(text.encode(), salt=b'plainpg', n=2**14, r=8, p=1, dklen=3).hex()}>"


def hide(x: Plain, name: object = "") -> Plain:
    """With a stand-in for each secret, at any depth. All that lies under a secret's name is secret."""
    if isinstance(x, dict):
        return cast(Plain, {key: hide(value, name if is_secret(name, "") else key) for key, value in x.items()})
    if isinstance(x, list | tuple):
        return cast(Plain, type(x)(hide(item, name) for item in x))
    return cast(Plain, stand_in(str(x))) if is_secret(name, x) and not str(x).startswith(HIDDEN) else x


def values_in(x: object, name: object = "") -> Iterator[str]:
    """The secrets themselves, of four characters or more, by which to know a copy of one."""
    if isinstance(x, dict | list | tuple):
        for key, item in x.items() if isinstance(x, dict) else ((name, item) for item in x):
            yield from values_in(item, name if is_secret(name, "") else key)
    elif is_secret(name, x):
        yield from (text for text in [*re.findall(IN_URL, str(x)), *str(x).split()[-1:]] if len(text) >= 4)


def holds_secret(text: str) -> bool:
    """As JSON or Python would write one."""
    return bool(re.search(rf"""(?i){NAMES}(['"]?\s*[=:][\s\[({{]*['"]|(?<!tokens)['"]?\s*[=:]\s*\d)|{IN_URL}""", text))


def without_secrets(argv: list[str]) -> list[str]:
    """A command line, less each flag whose value holds one."""
    values = [i for i, word in enumerate(argv) if holds_secret(word)]
    left_out = {*values, *(i - 1 for i in values if not argv[i].startswith("--"))}
    return [word for i, word in enumerate(argv) if i not in left_out]


def check_wrappers(wrappers: tuple[str, ...]) -> None:
    fix = "Have the wrapper read its secret from os.environ."
    require(not any(map(holds_secret, wrappers)), f"--env-wrappers is saved as it is typed. {fix}")
