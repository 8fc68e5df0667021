"""A table as Markdown, CSV and LaTeX. The first row is the header. No cell is interpreted as markup or a formula."""

import csv
import html
import io
import re
from pathlib import Path

from plumbing.files import escape_csv_formula, write_text

LATEX_ESCAPES = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "`": r"\textasciigrave{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
    "[": "{[}",  # at the start of a row, [ and * would be arguments of the preceding \\
    "*": "{*}",
}


def replace_control_characters(cell: str) -> str:
    return re.sub(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]+", " ", cell)


def escape_markdown(cell: str) -> str:
    """An underscore between two letters or digits is not emphasis, so it is left as it is."""
    text = html.escape(replace_control_characters(cell), quote=False)
    return re.sub(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)


def escape_latex(cell: str) -> str:
    text = replace_control_characters(cell).translate(str.maketrans(LATEX_ESCAPES))
    return re.sub(r"-(?=-)", "-{}", text)  # -- would become an en dash


def format_markdown(rows: list[list[str]]) -> str:
    rows = [rows[0], ["---"] * len(rows[0]), *rows[1:]]
    return "".join("| " + " | ".join(map(escape_markdown, row)) + " |\n" for row in rows)


def format_latex(rows: list[list[str]]) -> str:
    """A tabular environment that needs no package."""
    header, *body = (" & ".join(map(escape_latex, row)) + r" \\" for row in rows)
    begin = r"\begin{tabular}{" + "l" * len(rows[0]) + "}"
    return "\n".join([begin, r"\hline", header, r"\hline", *body, r"\hline", r"\end{tabular}", ""])


def escape_csv_value(cell: str) -> str:
    """A signed number stays a number."""
    return cell if re.fullmatch(r"[+-][0-9]+(\.[0-9]+)?", cell) else escape_csv_formula(cell)


def format_csv(rows: list[list[str]]) -> str:
    """The header and the first column hold names, so a signed number is escaped there too."""
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(escape_csv_formula, rows[0]))
    writer.writerows([escape_csv_formula(name), *map(escape_csv_value, values)] for name, *values in rows[1:])
    return "\ufeff" + text.getvalue()  # Excel detects UTF-8 only by the byte order mark


def write_tables(rows: list[list[str]], path_stem: Path) -> None:
    """Write `path_stem` with .md, .csv and .tex appended."""
    path_stem.parent.mkdir(parents=True, exist_ok=True)
    for suffix, format_table in (".md", format_markdown), (".csv", format_csv), (".tex", format_latex):
        write_text(path_stem.with_name(path_stem.name + suffix), format_table(rows))
