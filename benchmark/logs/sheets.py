"""Read the CSV files that people make: a table of results, and a table of reference scores."""

import math
import re
from collections import defaultdict
from pathlib import Path
from unicodedata import normalize

import numpy as np
import pandas as pd

from .runs import GIVEN, Run, read_lines

ALIASES = {"env_id": "env", "environment": "env", "global_step": "step", "_step": "step", "steps": "step"}
MISSING = ["", "nan", "na", "n/a", "#n/a", "null", "none", "-", "–", "—"]


class NotThatTable(ValueError):
    """The file has no header with the columns that were asked for."""


def column_name(text: str) -> str:
    name = "_".join(text.replace('"', "").lower().split())
    return ALIASES.get(name, name)


def read_table(path: Path, names: list[str], numbers: list[str], notes: list[str]) -> pd.DataFrame:
    """Those columns of text and of numbers, with each row's line as its index."""
    columns = [*names, *numbers]
    lines = read_lines(path)
    headers = (
        (i, x) for i, line in enumerate(lines) for x in ",;\t|" if {*columns} <= {*map(column_name, line.split(x))}
    )
    if not (header := next(headers, None)):
        raise NotThatTable(f"{path} has no header with the columns {','.join(columns)}. Is it saved as `CSV UTF-8`?")
    start, delimiter = header
    as_typed: dict = {"dtype": str, "na_filter": False, "skip_blank_lines": False, "skipinitialspace": True}
    try:
        table = pd.read_csv(path, sep=delimiter, skiprows=start, header=None, **as_typed)
    except UnicodeError:
        raise ValueError(f"{path} is not UTF-8. Save it as `CSV UTF-8`.") from None
    except pd.errors.ParserError as error:
        fix = "Quote any cell that holds the delimiter, and close each quote."
        raise ValueError(f"{path} has a row with more cells than the header, or an open quote. {fix} {error}") from None

    table = table.map(lambda cell: normalize("NFC", " ".join(cell.split())))  # a no-break space is a space
    table.columns = [*map(column_name, table.iloc[0])]
    table.index = table.index + start + 1
    if twice := [name for name in columns if [*table.columns].count(name) > 1]:
        raise ValueError(f"{path} has two columns for `{twice[0]}`. Remove one.")
    unnamed = table.iloc[:, max(i for i, name in enumerate(table.columns) if name) + 1 :]
    for line in unnamed.index[unnamed.ne("").any(axis=1)]:
        raise ValueError(f"{path}, line {line}, has more cells than the header. Quote any cell that holds a comma.")
    table = table[columns][table[names[-1]].map(column_name).ne(names[-1]) & table.ne("").any(axis=1)]
    is_row = table.ne("").sum(axis=1) > max(1, len(columns) - 3)
    notes += [f"{path}, line {line}, is skipped: it is not a row of the table." for line in table.index[~is_row]]
    return table[is_row].assign(**{name: read_numbers(path, table[is_row][name], delimiter) for name in numbers})


def read_numbers(path: Path, cells: pd.Series, delimiter: str) -> pd.Series:
    """With NaN for an empty cell. The decimal mark is a point, and there are no marks between thousands."""
    values = pd.to_numeric(cells.str.replace("−", "-"), errors="coerce").astype(float)
    for line, text in cells[~np.isfinite(values) & ~cells.str.lower().isin(MISSING)].items():
        raise ValueError(f"{path}, line {line}: write the {cells.name} `{text}` as a number such as 1234.5.")
    pointed = cells[cells.str.contains(".", regex=False)]
    if delimiter != "," and len(pointed) and pointed.str.fullmatch(r"[-−]?[1-9]\d{0,2}\.\d{3}").all():
        line, text = next(iter(pointed.items()))
        doubt = f"`{text}` could be {text} or {text.replace('.', '')}"
        raise ValueError(f"{path}, line {line}: {doubt}. Save it with commas between the cells.")
    return values


def read_results(path: Path, notes: list[str]) -> list[Run]:
    points: dict[tuple[str, ...], dict[float, float]] = defaultdict(dict)
    table = read_table(path, ["env", "setting", "seed"], ["step", "value"], notes)
    for line, env_id, setting, seed, step, value in table.itertuples():
        if not (env_id and setting and seed):
            raise ValueError(f"{path}, line {line}, lacks its env, setting or seed. Fill in every row.")
        run = (env_id, setting, re.sub(r"^0*(\d+?)([.,]0*)?$", r"\1", seed))
        if math.isnan(step + value):
            notes.append(f"{path}, line {line}, has no step or no value.")
        if not math.isnan(step) and not np.array_equal(points[run].setdefault(step, value), value, equal_nan=True):
            raise ValueError(f"{path}, line {line}, gives a second value for one env, setting, seed and step.")
    runs = []
    spellings = dict[str, str]()
    for name in dict.fromkeys(name for run in points for name in run[:2]):
        first = spellings.setdefault(normalize("NFKC", name).casefold().rstrip("."), name)
        if first != name and first.casefold() == name.casefold():
            raise ValueError(f"{path} has both `{first}` and `{name}`. Spell them alike, or make them differ in more.")
        if first != name:
            notes.append(f"{path}: `{first}` and `{name}` are taken for two names. If they are one, spell them alike.")
    for (env_id, setting, seed), values in points.items():
        series = np.array([[step, math.nan, value] for step, value in sorted(values.items())])
        config = {"env_id": env_id, "exp_name": setting, "seed": seed}
        runs.append(Run(path, config, {"global_step": float(series[-1, 0])}, {GIVEN: series}, source="table"))
    if not runs:
        notes.append(f"{path} has no rows with values.")
    return runs


def read_references(path: Path, notes: list[str]) -> dict[str, tuple[float, float]]:
    references: dict[str, tuple[float, float]] = {}
    for line, env_id, low, high in read_table(path, ["env"], ["low", "high"], notes).itertuples():
        if not abs(high - low) > 0 or references.setdefault(env_id, (low, high)) != (low, high):
            raise ValueError(f"{path}, line {line}: give each env once, with a low and a high that differ.")
    return references
