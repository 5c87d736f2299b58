"""Write rows as CSV, Markdown, LaTeX and terminal text. Names stay text in each."""

import math
import re
from pathlib import Path

import pandas as pd

Row = dict  # from a column's name to text, a number or None
GREEK = "alpha beta gamma delta epsilon zeta eta theta kappa lambda mu nu xi pi rho sigma tau phi chi psi omega"
SYMBOLS = dict(zip("αβγδεζηθκλμνξπρστφχψω", GREEK.split(), strict=True))
SYMBOLS |= {x.upper(): SYMBOLS[x].title() for x in "γδθλξπσφψω"} | {"≤": "le", "≥": "ge", "≈": "approx", "∞": "infty"}
SETTABLE = "àáâäãåçèéêëìíîïñòóôöõøùúûüýÿßÀÁÂÄÇÈÉÑÖÜ±×°µ–—"


def cell(value: str | float | None) -> str:
    if value is None:
        return ""
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    return f"{value:,}" if isinstance(value, int) else re.sub(r"[\x00-\x1f\x7f]", " ", value)


def as_text(rows: list[Row]) -> str:
    return pd.DataFrame(rows, dtype=object).map(cell).to_string(index=False)


def escape(text: str) -> str:
    """Escape Markdown. An underscore inside a word means nothing there, and is left alone."""
    return re.sub(r"[\\`*\[\]<>|$&~]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", cell(text))


def as_markdown(rows: list[Row]) -> str:
    rule = ["---" if isinstance(value, str) else "--:" for value in rows[0].values()]
    body = [[escape(cell(value)) for value in row.values()] for row in rows]
    lines = [list(rows[0]), rule, *body]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def escape_latex(text: str) -> str:
    named = {"\\": "backslash", "~": "asciitilde", "^": "asciicircum", "<": "less", ">": "greater", "|": "bar"}
    special = {x: f"\\text{name}{{}}" for x, name in named.items()} | {x: f"\\{x}" for x in "&%$#_{}"}
    special |= {x: f"$\\{name}$" for x, name in SYMBOLS.items()}
    special |= {"[": "{[}", "*": "{*}"}  # a row may begin with those
    # Of the rest, pdfLaTeX's default fonts have little beyond ASCII and the accented vowels.
    unsettable = {x: f"(U+{ord(x):04X})" for x in text if not x.isascii() and x not in SETTABLE}
    return cell(text).translate(str.maketrans(unsettable | special))


def with_radius(mean: float, radius: float | None) -> str:
    """Both to two digits of the radius, or without one, to three of the mean."""
    has_width = radius and radius > 1e-9 * abs(mean)  # less is only rounding
    size = radius if radius and has_width else abs(mean) / 10
    places = max(0, 1 - math.floor(math.log10(size))) if size else 0
    return " ± ".join(f"{x:.{places}f}" for x in (mean, radius) if x is not None)


def as_latex(results: list[Row], labels: list[str]) -> str:
    """Envs down and settings across: the mean, the radius of its interval, and the number of seeds."""
    entries = {}
    for row in results:
        if row["mean"] is not None:
            radius = None if row["ci_high"] is None else row["ci_high"] - row["mean"]
            text = with_radius(row["mean"], radius).replace("±", r"\pm")
            entries[row["env_id"], row["label"]] = f"${text}$ ({row['seeds']})"
    measures = {row["env_id"]: row["measure"] for row in results}
    lines = [["Environment", *map(escape_latex, labels)]]
    for env_id, measure in measures.items():
        name = env_id if len(set(measures.values())) == 1 else f"{env_id} ({measure})"
        lines.append([escape_latex(name), *(entries.get((env_id, label), "--") for label in labels)])
    header, *body = (" & ".join(line) + r" \\" for line in lines)
    what = escape_latex(" or ".join(sorted(set(measures.values()))))
    comment = f"% Final {what}: mean, radius of its 95% interval (Student's t), and seeds. Needs booktabs."
    opening = [comment, rf"\begin{{tabular}}{{l{'r' * len(labels)}}}", r"\toprule", header, r"\midrule"]
    return "\n".join([*opening, *body, r"\bottomrule", "\\end{tabular}\n"])


def write_csv(rows: list[Row], path: Path) -> None:
    def defuse(value: object) -> object:  # a spreadsheet would run it as a formula
        return f"'{value}" if isinstance(value, str) and re.match(r"\s*[=+\-@]|[\t\r]", value) else value

    defused = [{defuse(key): defuse(x) for key, x in row.items()} for row in rows]
    pd.DataFrame(defused, dtype=object).to_csv(path, index=False)
