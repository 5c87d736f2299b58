"""Keeps passwords and tokens out of all that a run writes or sends."""

import hashlib
import re
from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from typing import TypeVar, cast

from .errors import require

HIDDEN = "<secret"  # how each stand-in begins
# The scripts have the same rule. They refuse what this module hides.
SECRET = r"""(?xi)
    (token|secret|passw(or)?d|passphrase|credential|auth(orization)?|(api|access|secret|private|license).?keys?
        |(?<!obs)(?<!sort|info|goal)(?<!state|image)(?<!observation)[-_?&]key(?!s))  # such a name,
    (?!(?<=token)s\W+\d)s?  # but not a count such as max_tokens=5,
    (['"]?\s*[=:]|['"],(?=\s*['"][^'"]*['"][])]))\s*  # as in name=, 'name': or the pair ('name', 'value'),
    (?!\s|None|True|False|''|""|\(\)|\[\]|\{\})  # with a value;
    |://[^/\s@]+@  # or a URL with a login
"""
Plain = TypeVar("Plain")


def holds_secret(text: str) -> bool:
    """As JSON, Python, a URL or a command line would write one."""
    return bool(re.search(SECRET, text))


def is_secret(name: object, x: object) -> bool:
    return holds_secret(repr({name: x}))


@cache
def stand_in(text: str) -> str:
    """Equal for equal values, so that a setting that was taken for a secret still tells runs apart."""
    return f"{HIDDEN} {hashlib.scrypt(text.encode(), salt=b'plainpg', n=2**14, r=8, p=1, dklen=3).hex()}>"


def entries(x: dict | list | tuple, name: object) -> list[tuple[object, object]]:
    """Each item, and the name that it goes by. All that lies under a secret's name is secret."""
    if isinstance(x, dict):
        return [(name if is_secret(name, "x") else key, item) for key, item in x.items()]
    if len(x) == 2 and isinstance(x[0], str) and is_secret(x[0], "x"):  # such as a header and its value
        return [(name, x[0]), (x[0], x[1])]
    return [(name, item) for item in x]


def hide(x: Plain, name: object = "") -> Plain:
    """With a stand-in for each secret, at any depth."""
    if not is_secret(name, x):
        return x
    hidden: object = x
    if isinstance(x, dict | list | tuple):
        items = [hide(item, key) for key, item in entries(x, name)]
        hidden = dict(zip(x, items, strict=True)) if isinstance(x, dict) else type(x)(items)
    return cast(Plain, hidden if HIDDEN in str(hidden) else stand_in(str(x)))


def values_in(x: object, name: object = "") -> Iterator[str]:
    """The secrets themselves, of four characters or more, by which to know a copy of one."""
    if isinstance(x, dict | list | tuple):
        for key, item in entries(x, name):
            yield from values_in(item, key)
    elif is_secret(name, x):
        text = str(x)
        logins = re.findall(r"://(?:[^/\s:@]*:)?([^/\s@]+)@", text)
        assigned = [value for key, value in re.findall(r"([?&]?[\w-]+)=([^&;\s]+)", text) if is_secret(key, value)]
        yield from (found for found in [*logins, *assigned, *text.split()[-1:]] if len(found) >= 4)


def without_secrets(argv: list[str]) -> list[str]:
    """A command line, less each flag whose value is or holds one."""
    left_out = set()
    for i, (before, word) in enumerate(pairwise(["", *argv])):
        is_value = not word.startswith("--")
        if holds_secret(f"{before}={word}" if is_value and before.startswith("--") else word):
            left_out |= {i - 1, i} if is_value else {i}
    return [word for i, word in enumerate(argv) if i not in left_out]


def check_wrappers(wrappers: tuple[str, ...]) -> None:
    fix = "Have the wrapper read its secret from os.environ."
    require(not any(map(holds_secret, wrappers)), f"--env-wrappers is saved as it is typed. {fix}")
