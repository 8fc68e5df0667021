"""Parsing class files, handwritten or exported by labeling tools."""

import csv
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ..errors import UsageError
from ..files import read_text
from .lists import strip_delimiters

CLASS_FILE_NAMES = ("classes.txt", "_classes.csv", "labelmap.txt", "class_dict.csv", "classes.csv")
HEADER_PATTERNS = {
    "name": r"((class|label|category|object)(e?s)?|categories)?[ _]?(names?|list)?:?",
    "id": r"((class|label|pixel|category)[ _]?)?(id|index|value|number)",
    "r": "r|red",
    "g": "g|green",
    "b": "b|blue",
}
DELIMITERS = ",;\t|"
SEPARATOR_PATTERN = r"[\s,;|:=]+"
NUMBERS_PATTERN = rf"-?\d+(?:(?:{SEPARATOR_PATTERN}-?\d+){{2}})?"  # an id, or R G B
QUOTING_HINT = 'Write every line as NAME, NAME ID or NAME R G B, and quote a name to keep it as written: "grade 1".'


class ClassFile(NamedTuple):
    names: list[str]
    ids: list[int]  # empty if the file has no ids
    colors: list[int]  # 0xRRGGBB; empty if the file has no colors


class Line(NamedTuple):
    path: Path
    number: int
    text: str

    def create_error(self, cause: str, fix: str = QUOTING_HINT) -> UsageError:
        return UsageError(f"{self.path}, line {self.number}: {self.text!r} {cause}. {fix}")


class Row(NamedTuple):
    line: Line
    name: str
    id: str | None = None
    color: str | None = None


def split_numbers(text: str) -> list[str]:
    return re.split(SEPARATOR_PATTERN, text.strip("()[] "))


def parse_mask_value(text: str) -> int:
    """Parse an id, or R G B into 0xRRGGBB."""
    with suppress(ValueError):
        numbers = [float(number) for number in split_numbers(text)]  # pandas writes 128 as 128.0
        if len(numbers) == 1 and numbers[0].is_integer() and 0 <= numbers[0] <= 65535:
            return int(numbers[0])
        if len(numbers) == 3 and all(number in range(256) for number in numbers):
            return int.from_bytes(map(int, numbers))
    raise UsageError(f"{text!r} is not a mask value. Use an id from 0 to 65535, or R G B from 0 to 255.")


def split_cells(text: str, delimiter: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([text], delimiter=delimiter, skipinitialspace=True))]


def find_columns(header: list[str]) -> dict[str, int]:
    """The index of each column that matches HEADER_PATTERNS."""
    columns: dict[str, int] = {}
    for index, cell in enumerate(header):
        for column, pattern in HEADER_PATTERNS.items():
            if cell and re.fullmatch(pattern, cell, re.IGNORECASE):
                columns.setdefault(column, index)
    return columns


def find_header(lines: list[Line]) -> tuple[int, str] | None:
    """The index and the delimiter of the line with a name column and value columns. Lines above it are a title."""
    for index, line in enumerate(lines):
        for delimiter in DELIMITERS if index else DELIMITERS + " ":
            columns = find_columns(split_cells(line.text, delimiter)).keys()
            if columns >= {"name", "id"} or columns >= {"name", "r", "g", "b"}:
                return index, delimiter
    return None


def parse_table(lines: list[Line], delimiter: str) -> list[Row]:
    """Parse a header, whose columns may be in any order, and the rows below it."""
    header = split_cells(lines[0].text, delimiter)
    columns = find_columns(header)
    rows = []
    for line in lines[1:]:
        cells = split_cells(line.text, delimiter)
        values = {column: cells[index] for column, index in columns.items() if index < len(cells) and cells[index]}
        if len(values) < len(columns) or any(cells[len(header) :]):
            raise line.create_error(
                f"does not match the header {lines[0].text!r}",
                "Fill in each column once, and quote a name that contains the delimiter.",
            )
        color = " ".join(values[channel] for channel in "rgb") if values.keys() >= set("rgb") else None
        rows.append(Row(line, values["name"], values.get("id"), color))
    return rows


def parse_line(line: Line) -> Row:
    """Parse a name and an optional id or R G B, including CVAT's 'name:R,G,B:parts:actions'."""
    text = line.text.strip(DELIMITERS + " ")
    if match := re.fullmatch(rf'("(?:[^"]|"")+")(?:{SEPARATOR_PATTERN}(.*))?', text):
        name = split_cells(match[1], ",")[0]
        value = strip_delimiters(match[2] or "").replace('"', "")
    else:
        text = re.sub(r"(:\d+,\d+,\d+):.*", r"\1", text)
        pattern = rf"(.+?)(?:{SEPARATOR_PATTERN}({NUMBERS_PATTERN}|\({NUMBERS_PATTERN}\)))?$"
        name, value = re.findall(pattern, text)[0]
        if re.search(r'^"|[\t;\0]|,.*\d', name):  # as in "sky,0,flat"
            raise line.create_error("has extra columns or an unclosed quote")
    return Row(line, name, color=value) if len(split_numbers(value)) == 3 else Row(line, name, id=value or None)


def parse_list(lines: list[Line], mask_ids: Collection[int]) -> list[Row]:
    """Parse lines without a header. All must have the same format."""
    rows = [parse_line(line) for line in lines]
    if lines and all(re.match(rf"\d+\.?{SEPARATOR_PATTERN}\D", line.text) for line in lines):
        raise lines[0].create_error("could start with an id")

    # In "grade 1", "grade 2", the numbers cannot be ids, because the classes would have the same name.
    numbered_names = [row.name for row in rows if row.id]
    if all(numbered_names.count(name) > 1 for name in numbered_names):
        for index, row in enumerate(rows):
            text = row.line.text.strip(DELIMITERS + " ")
            if row.id and not re.search(f'["{DELIMITERS}]', text):
                rows[index] = Row(row.line, text)

    for row in rows[1:]:
        if (bool(row.id), bool(row.color)) != (bool(rows[0].id), bool(rows[0].color)):
            raise row.line.create_error(f"has another format than line {lines[0].number}")

    # A first line such as "label" is a class if the masks use the last id, which would have no class otherwise.
    has_names_only = not any(row.id or row.color for row in rows)
    could_have_header = has_names_only and len(rows) > 2 and len(rows) - 1 not in mask_ids
    if could_have_header and "name" in find_columns(re.split(f"[{DELIMITERS}]", lines[0].text)):
        raise lines[0].create_error("could be a header or a class", "Delete a header, or put a class in quotes.")
    return rows


def read_lines(path: Path) -> list[Line]:
    """All lines but empty ones, comments, and the "__ignore__" that starts a LabelMe list."""
    lines = []
    for number, text in enumerate(read_text(path).splitlines(), 1):
        line = Line(path, number, text.strip(" "))
        is_comment = re.match(rf"#+([\s{DELIMITERS}]|$)", text.strip())
        if is_comment or strip_delimiters(text).strip(DELIMITERS + " ") in ("", "__ignore__"):
            continue
        if re.match(r"#\D", text.strip()):
            raise line.create_error("could be a comment or a class", 'Start a comment with "# ", or quote the name.')
        lines.append(line)
    return lines


def append_unique[Value](values: list[Value], value: Value, description: str) -> None:
    if value in values:
        raise UsageError(f"an earlier class has the same {description}. Use a unique {description} for each class.")
    values.append(value)


def read_class_file(path: Path, mask_ids: Collection[int] = ()) -> ClassFile:
    """`mask_ids`, the ids in the masks that are not ignored, tell a first class called "label" from a header."""
    lines = read_lines(path)
    if header := find_header(lines):
        index, delimiter = header
        rows = parse_table(lines[index:], delimiter)
    else:
        rows = parse_list(lines, mask_ids)

    table = ClassFile([], [], [])
    for row in rows:
        try:
            append_unique(table.names, row.name, "name")
            if row.id:
                append_unique(table.ids, parse_mask_value(row.id), "value")
            if row.color:
                append_unique(table.colors, parse_mask_value(row.color), "value")
        except UsageError as error:
            raise UsageError(f"{path}, line {row.line.number}: {error}") from None
    return table
