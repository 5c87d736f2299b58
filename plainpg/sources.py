"""Finds the user's own source files, without running any."""

import ast
import os
import re
import site
import sysconfig
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, lru_cache
from pathlib import Path


@cache
def library_folders() -> list[Path]:
    installed = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
    return [Path(folder).absolute() for folder in (*installed, str(Path(__file__).parent))]


def is_local(file: Path) -> bool:
    """Neither an installed library's nor this package's."""
    if file.suffix != ".py" or "site-packages" in file.parts:
        return False
    return not any(map(file.absolute().is_relative_to, library_folders())) and file.is_file()


def modules_named_by(env_id: str, env_wrappers: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Each field of Args that may make a run import a module, and that module."""
    yield "env_id", env_id.partition(":")[0]
    for text in env_wrappers:
        yield "env_wrappers", re.split("[:(]", text)[0]


@lru_cache(maxsize=512)
def imported_names(source: bytes, package: str) -> list[str]:
    """With the modules that text such as an entry point's "module:Class" names."""
    names: list[str] = []
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except SyntaxError:
        return names
    for node in nodes:
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            parents = package.split(".")[: package.count(".") + 2 - node.level] if node.level else []
            base = ".".join(filter(None, [*parents, node.module]))
            names += [base, *(f"{base}.{alias.name}" for alias in node.names)]
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            names += re.findall(r"^([\w.]+):[\w./-]+$", node.value)
    return names


def find_module(stem: str, folders: Sequence[Path]) -> tuple[str, Path]:
    """Its path within the first folder that has it, or "", and its whole path."""
    for folder in folders:
        for relative in (f"{stem}/__init__.py", f"{stem}.py"):
            if os.path.isfile(f"{folder}/{relative}"):  # most are not, and a Path takes longer to make
                return relative, folder / relative
    return "", Path()


def local_sources(files: dict[str, Path], names: Iterable[str], folders: Sequence[Path]) -> dict[str, bytes]:
    """Those files, the local modules of those names, and all that they import from the folders, by relative path."""
    sources = {name: file.read_bytes() for name, file in files.items()}
    seen = {x.resolve() for x in files.values()}
    wanted = [*names, *(name for source in sources.values() for name in imported_names(source, ""))]
    tried = set()
    for name in wanted:  # it grows as we go
        parts = [part for part in name.split(".") if part.isidentifier()]
        for stem in ("/".join(parts[:n]) for n in range(1, len(parts) + 1)):
            if stem in tried:
                continue
            tried.add(stem)
            relative, file = find_module(stem, folders)
            if relative and file.resolve() not in seen and is_local(file) and parts[0] != "plainpg":
                seen.add(file.resolve())
                sources[relative] = file.read_bytes()
                wanted += imported_names(sources[relative], ".".join(Path(relative).parent.parts))
    return sources
