"""Write rows as CSV, Markdown and terminal text. Names stay text in each."""

import csv
import re
from pathlib import Path
from typing import Any

Row = dict[str, Any]


def cell(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    return f"{value:,}" if isinstance(value, int) else re.sub(r"[\x00-\x1f\x7f]", " ", value)


def as_text(rows: list[Row]) -> str:
    lines = [list(rows[0]), *([cell(value) for value in row.values()] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    aligns = ["<" if isinstance(value, str) else ">" for value in rows[0].values()]
    return "\n".join("  ".join(map("{:{}{}}".format, line, aligns, widths)).rstrip() for line in lines)


def escape(text: str) -> str:
    """Escape Markdown. An underscore inside a word means nothing there, and is left alone."""
    return re.sub(r"[\\`*\[\]<>|$&~]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", cell(text))


def as_markdown(rows: list[Row]) -> str:
    rule = ["---" if isinstance(value, str) else "--:" for value in rows[0].values()]
    lines = [list(rows[0]), rule, *([escape(cell(value)) for value in row.values()] for row in rows)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def write_csv(rows: list[Row], path: Path) -> None:
    def defuse(value: Any) -> Any:  # a spreadsheet would run it as a formula
        return f"'{value}" if isinstance(value, str) and re.match(r"\s*[=+\-@]|[\t\r]", value) else value

    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([list(rows[0]), *(map(defuse, row.values()) for row in rows)])
