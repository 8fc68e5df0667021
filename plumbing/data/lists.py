"""Text files that list one image per line."""

import re
from collections.abc import Iterator
from pathlib import Path

from ..errors import UsageError
from ..files import read_text, write_text
from .examples import Example
from .images import IMAGE_EXTENSIONS

EXTENSION_PATTERN = re.compile(rf"\.(?:{'|'.join(IMAGE_EXTENSIONS)})(?:[\s,;\"]|$)", re.IGNORECASE)


def strip_delimiters(line: str) -> str:
    """Remove the leading and trailing quotes and empty cells of a spreadsheet export."""
    return line.strip().strip('",;\t')


def escape_name(name: str) -> str:
    """Backslash-escape what a line of UTF-8 cannot hold: line breaks, and a file name's undecodable bytes."""
    return re.sub(r"[\n\r\ud800-\udfff]", lambda match: match[0].encode("unicode_escape").decode(), name)


def iterate_candidate_names(line: str) -> Iterator[str]:
    """The names that `line` may refer to: for "images/a/b.jpg masks/a/b.png", also images/a/b, a/b and b."""
    content = strip_delimiters(line)
    yield line
    yield content

    components = EXTENSION_PATTERN.split(content)[0].replace("\\", "/").split("/")
    is_comment = content.startswith("#") and " " in line
    suffix_count = 1 if is_comment else len(components)
    for start in range(suffix_count):
        yield "/".join(components[start:])


def select_examples(examples: list[Example], path: Path, description: str) -> list[Example]:
    """The examples that the file lists, sorted by name. A line is a name, an image path, or image and mask paths.

    `description` completes the error message "there is no such ...".
    """
    examples_by_name = {escape_name(example.name): example for example in examples}
    selected_names = set()
    for line in read_text(path).split("\n"):
        content = strip_delimiters(line)
        name = next((name for name in iterate_candidate_names(line) if name in examples_by_name), None)
        if name is not None:
            selected_names.add(name)
        elif content and not content.startswith("#"):
            hint = " (SBD masks are not supported: use a split of VOC's 1,464)" if "SegmentationClass" in line else ""
            raise UsageError(f"{path} lists {content!r}, but there is no such {description}{hint}.")
    if not selected_names:
        raise UsageError(f"{path} is empty. List one image per line.")
    return sorted((examples_by_name[name] for name in selected_names), key=lambda example: example.name)


def write_example_list(path: Path, examples: list[Example]) -> None:
    write_text(path, "".join(f"{escape_name(example.name)}\n" for example in examples))
