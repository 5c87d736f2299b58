"""Describes functions by their text and the plain values that they hold, so that two methods are never pooled."""

import ast
import dis
import inspect
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from enum import Enum
from functools import lru_cache, partial
from operator import attrgetter
from pathlib import Path, PurePath
from types import CodeType, FunctionType, MethodType, ModuleType

import numpy as np
import torch

from ... import secrets
from ...protocols import Args, Functions
from ...sources import is_local
from ..format import BOOKKEEPING, digest

LITERALS = (bool, int, float, complex, str, bytes, type(None), type(...))
PLAIN = (*LITERALS, range, slice, PurePath, Enum, np.generic, np.dtype)
MOST_DEPTH = 12


def file_of(x: object) -> Path:
    return Path(getattr(inspect.getmodule(x), "__file__", None) or "")


def is_users(x: FunctionType | type) -> bool:
    """In a local file, or in none, as in a notebook. A script's own definitions are known by its hash."""
    module = inspect.getmodule(x)
    if hasattr(module, "ALGORITHM"):
        return False
    return is_local(file_of(x)) or module is None or (module.__name__ == "__main__" and not file_of(x).name)


def words_of(code: CodeType) -> Iterator[object]:
    """The names and the constants that a function uses, and those within it."""
    yield from code.co_names
    for constant in code.co_consts:
        yield from words_of(constant) if isinstance(constant, CodeType) else [constant]


def attributes_of(code: CodeType) -> set[str]:
    """The names that come only after a dot, and so do not stand for a global of that name."""
    dotted = set[str]()
    bare = set[str]()
    codes = [code]
    for each in codes:
        codes += [x for x in each.co_consts if isinstance(x, CodeType)]
        for step in dis.get_instructions(each):
            if isinstance(step.argval, str):
                (dotted if step.opname.endswith(("_ATTR", "_METHOD")) else bare).add(step.argval)
    return dotted - bare


class Describer:
    """Turns an object into nested lists that do not depend on addresses, paths or the order of a set."""

    def __init__(self, args: Args) -> None:
        self.args = args
        self.within = list[int]()
        self.opaque: set[str] = set()  # the types that could not be looked into
        self.files: set[Path] = set()  # of the user's functions and classes
        self.known: dict[int, tuple[object, str]] = {}  # by id, with the object, so that its id stays its own

    def __call__(self, x: object) -> object:
        if isinstance(x, PLAIN):
            return repr(x)
        if id(x) in self.within or hasattr(type(x), "total_steps"):  # arguments are compared field by field
            return None
        if id(x) not in self.known:  # many paths may lead to one object
            if len(self.within) > MOST_DEPTH:
                return self.give_up(x)
            self.within.append(id(x))
            self.known[id(x)] = x, digest(self.parts(x))
            self.within.pop()
        return self.known[id(x)][1]

    def give_up(self, x: object) -> str:
        self.opaque.add(type(x).__name__)
        return type(x).__name__

    def parts(self, x: object) -> object:
        match x:
            case torch.Tensor():
                return self(x.detach().cpu().double().numpy())
            case np.ndarray():
                return self(x.tolist()) if x.dtype == object else [x.shape, digest(x.tobytes())]
            case np.random.Generator():
                return self(x.bit_generator.state)
            case Mapping():
                return [[self(key), self(value)] for key, value in x.items()]
            case set() | frozenset():
                return sorted(map(str, map(self, x)))
            case list() | tuple() | deque():
                return [self(item) for item in x]
            case partial():
                return [self(x.func), self(x.args), self.named(x.keywords)]
            case MethodType():
                return [self(x.__func__), self(x.__self__)]
            case ModuleType():
                return x.__name__
            case FunctionType() | type() if is_users(x):
                self.files.add(file_of(x))
                return [x.__name__, self.named(self.held_by(x))]
            case _ if inspect.isroutine(x) or isinstance(x, type | property | np.ufunc):  # a library's goes by its name
                wrapped = getattr(x, "__wrapped__", None) or getattr(x, "__self__", None)
                return [getattr(x, "__qualname__", getattr(x, "__name__", "")), self(wrapped)]
            case _ if hasattr(x, "__dict__"):
                return [self(type(x)), self.named(vars(x))]
        return self.give_up(x)

    def held_by(self, x: FunctionType | type) -> dict[str, object]:
        if isinstance(x, type):
            own = {name: value for name, value in vars(x).items() if name[:2] != "__" or inspect.isfunction(value)}
            return {name: value for name, value in own.items() if name != "_abc_impl"} | {"<bases>": x.__bases__}
        words = list(words_of(x.__code__))
        attributes = attributes_of(x.__code__)
        held = {name: value for name, value in x.__globals__.items() if name in words and name not in attributes}
        for name, cell in zip(x.__code__.co_freevars, x.__closure__ or (), strict=True):
            with suppress(ValueError):  # it is yet to be assigned
                held[name] = cell.cell_contents
        for name, module in list(held.items()):  # such as settings.GAIN
            if isinstance(module, ModuleType) and is_local(file_of(module)):
                held |= {f"{name}.{key}": y for key, y in vars(module).items() if key in words and isinstance(y, PLAIN)}
        held |= {name: y.default for name, y in inspect.signature(x).parameters.items() if y.default is not y.empty}
        return held | {"<words>": words, "<text>": self.text_of(x)}

    def text_of(self, function: FunctionType) -> str:
        """It tells two functions of one name apart."""
        code = getattr(inspect.unwrap(function), "__code__", function.__code__)
        if code.co_filename == "<string>":  # python -c, or a method that a dataclass has made
            return "".join(sys.orig_argv[2:3]) if sys.argv[0] == "-c" else ""
        with suppress(OSError, SyntaxError, TypeError):
            return inspect.getsource(function)
        self.opaque.add("function with no source")
        return ""

    def named(self, values: Mapping[str, object]) -> list:
        """Leaves out what has the name and the value of a bookkeeping argument, as the seed has."""
        kept = []
        for name, x in values.items():
            is_argument = isinstance(x, PLAIN) and str(x) == str(getattr(self.args, name, ...))
            is_bookkeeping = is_argument and name in BOOKKEEPING
            if not is_bookkeeping:
                kept.append([str(name), str(self(secrets.hide(x, name) if isinstance(x, str) else x))])
        return sorted(kept)


def describe_functions(functions: Functions, args: Args) -> dict[str, object]:
    """Call it before the functions are, for a call may change what they hold."""
    described: dict = {}
    for name, function in functions.items():
        if function:
            describer = Describer(args)
            title = getattr(function, "__name__", type(function).__name__)
            described[name] = f"{title}@{digest(describer(function))[:8]}"
            if describer.opaque and name != "on_iteration":
                unseen = [f"{name} holds a {kind}" for kind in sorted(describer.opaque)]
                described.setdefault("undescribed", []).extend(unseen)
    return described


def users_files(functions: list, args: Args) -> set[Path]:
    describer = Describer(args)
    describer(functions)
    return set(filter(is_local, describer.files))


def replaced_parts(script: ModuleType) -> dict[str, object]:
    """What a program has put in the place of the script's own definitions, as `ppo.compute_loss = mine` does."""
    found: dict[str, object] = {}
    for path in definitions_in(Path(str(script.__file__)).read_bytes()):
        x = attrgetter(path)(script)
        own = inspect.unwrap(getattr(x, "fget", x))
        is_another = (own.__module__, getattr(own, "__qualname__", "")) != (script.__name__, path)
        file = getattr(getattr(x, "__code__", None), "co_filename", "")
        if is_another or is_elsewhere(file, script):
            found[path] = x
    return found


@lru_cache(maxsize=16)
def definitions_in(source: bytes) -> list[str]:
    """Each function, class and method, as `Agent.loss`."""
    paths = []
    for node in ast.parse(source).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            paths.append(node.name)
        if isinstance(node, ast.ClassDef):
            paths += [f"{node.name}.{x.name}" for x in node.body if isinstance(x, ast.FunctionDef)]
    return paths


def is_elsewhere(file: str, script: ModuleType) -> bool:
    """A user's wrapper may have taken the name of what it wraps."""
    return file != script.__file__ and is_local(Path(file)) and not Path(file).samefile(str(script.__file__))
