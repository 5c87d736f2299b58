"""Rewrites what people and W&B sweeps type (--cuda true, 1e6, --actor_layers=[64, 64]) as tyro expects it."""

import ast
import json
import re
from contextlib import suppress
from typing import get_origin, get_type_hints

from ..errors import UserError, flag

LITERAL = "<python>"  # `Flags` reads what a dict holds under this key


def respell(argv: list[str], args_type: type) -> list[str]:
    types = {flag(name): kind for name, kind in get_type_hints(args_type).items()}
    words: list[str] = []
    latest = ""  # flag
    kind = None  # its type
    for word in argv:
        if word.startswith("--"):
            name, equals, word = word.partition("=")
            latest = name.replace("_", "-")
            words.append(latest)
            kind = types.get(latest)
            if not equals or word.startswith("-"):  # on its own, such a value would pass for a flag
                words[-1] += equals + word
                continue
        if kind is bool and word.lower() == "false":
            words[-1] = "--no-" + words[-1].removeprefix("--")
        elif not (kind is bool and word.lower() == "true"):
            words += [as_json(word, latest)] if dict in (kind, get_origin(kind)) else respell_value(word, kind)
    return words


def respell_value(word: str, kind: object) -> list[str]:
    if kind == tuple[int, ...]:
        return re.findall(r"[^][(),\s]+", word)
    if kind == tuple[str, ...] and word.startswith(("[", "(")):
        quoted = [text for _, text in re.findall(r"""(['"])(.*?)\1""", word)]
        return quoted or word.strip("[]()").replace(",", " ").split()
    return [word]


def as_json(word: str, name: str) -> str:
    """A script reads a dict as JSON. A Python one may hold tuples and numbers as keys, so it passes through as text."""
    with suppress(ValueError):
        if isinstance(json.loads(word), dict):
            return word
    with suppress(ValueError, SyntaxError, TypeError):
        if isinstance(ast.literal_eval(word), dict):
            return json.dumps({LITERAL: word})
    raise UserError(f"""{name} takes a JSON or Python dict, such as '{{"is_slippery": false}}'""")
