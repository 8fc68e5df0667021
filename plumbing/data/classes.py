"""The mapping from mask values (ids or colors) to class indices."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self, cast

import numpy as np

from ..errors import UsageError
from .class_files import parse_mask_value, read_class_file
from .examples import Example
from .images import NO_ID, MaskValue, Size, read_mask

IGNORE = -100  # "no label": the default ignore_index of PyTorch's cross-entropy
MAX_CLASSES = {"segmentation": 255, "classification": 1000}


@dataclass
class Classes:
    names: list[str]
    values: list[int]  # each class's id or color in the masks
    ignored_values: list[int] = field(default_factory=list)
    by_color: bool = False

    def to_dict(self) -> dict[str, Any]:
        """The serialized form. Its keys are part of the file format."""
        return dict(names=self.names, values=self.values, skipped=self.ignored_values, by_colour=self.by_color)

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        return cls(stored["names"], stored["values"], stored["skipped"], stored["by_colour"])

    @cached_property
    def lookup_table(self) -> np.ndarray:
        """Class indices by mask value. The extra last entry maps VOID (-1) to IGNORE."""
        table = np.full(max(self.values + self.ignored_values) + 2, IGNORE, np.int16)
        table[self.values] = range(len(self.values))
        return table

    def get_value(self, mask_value: MaskValue) -> int:
        return mask_value.color if self.by_color else mask_value.id

    def get_example_values(self, example: Example) -> set[int]:
        return set(map(self.get_value, example.label_values))

    def read_label(self, example: Example, size: Size) -> np.ndarray:
        """Class indices: a scalar, or a mask resized to `size`. IGNORE if the example has no label."""
        if isinstance(example.label, Path | np.ndarray):
            return self.lookup_table[read_mask(example.label, size, self.by_color)]
        return np.asarray(self.lookup_table[-1 if example.label is None else example.label])

    def format_value(self, value: int) -> str:
        return " ".join(map(str, value.to_bytes(3))) if self.by_color else str(value)

    def validate_examples(self, examples: Iterable[Example]) -> None:
        """Raise UsageError if a label contains a value that is neither a class nor ignored."""
        known_values = set(self.values + self.ignored_values)
        for example in examples:
            if unknown := self.get_example_values(example) - known_values:
                description = "a color" if NO_ID in unknown else f"the value {self.format_value(min(unknown))}"
                raise UsageError(
                    f"{example.label} has {description}, which is not a class. Save masks without anti-aliasing; "
                    "for your own directory, add it to classes.txt or ignore it with --ignore."
                )

    def create_palette(self) -> np.ndarray:
        """[C, 3] RGB: the masks' colors, or the VOC color map, which spreads an index's bits over R, G and B."""
        if self.by_color:
            return np.array([list(value.to_bytes(3)) for value in self.values], np.uint8)
        bits = np.arange(len(self.names))[:, None] >> np.arange(12) & 1
        return ([128, 64, 32, 16] @ bits.reshape(-1, 4, 3)).astype(np.uint8)


def collect_mask_values(examples: Iterable[Example]) -> set[MaskValue]:
    return {mask_value for example in examples for mask_value in example.label_values}


def resolve_ignored_values(ignore: str, classes: Classes, examples: list[Example]) -> set[int]:
    """Convert --ignore, an id or R,G,B, to the representation that `classes` uses."""
    ignore = ignore.strip()
    if not ignore or ignore.startswith("-"):  # negative values are always ignored
        return set()
    value = parse_mask_value(ignore)
    mask_values = collect_mask_values(examples)
    if ignore.isdigit():
        return {classes.get_value(mask_value) for mask_value in mask_values if mask_value.id == value}
    return {classes.get_value(mask_value) for mask_value in mask_values if mask_value.color == value}


def remove_ignored_classes(classes: Classes, ignore: str, examples: list[Example]) -> Classes:
    ignored = resolve_ignored_values(ignore, classes, examples)
    remaining = {name: value for name, value in zip(classes.names, classes.values, strict=True) if value not in ignored}
    newly_ignored = sorted(ignored - set(classes.ignored_values))
    return Classes(list(remaining), list(remaining.values()), classes.ignored_values + newly_ignored, classes.by_color)


def check_antialiasing(value: int, classes: Classes, examples: list[Example], hint: str) -> None:
    """Raise UsageError unless `value` fills 2 × 2 pixels in some mask. An anti-aliasing artifact does not."""
    matches = [example for example in examples if value in classes.get_example_values(example)]
    for example in matches:
        region = read_mask(cast(Path, example.label), example.size, classes.by_color) == value
        if (region[1:, 1:] & region[1:, :-1] & region[:-1, 1:] & region[:-1, :-1]).any():
            return
    raise UsageError(
        f"{matches[0].label} looks lossy: {classes.format_value(value)} occurs only in isolated pixels and on edges. "
        f"Export masks without anti-aliasing. If that is a class: {hint}"
    )


def select_palette_values(mask_values: set[MaskValue]) -> set[MaskValue]:
    """The values that have both an id and a color other than that id's gray."""
    return {value for value in mask_values if value.id != NO_ID and not value.is_gray}


def check_palette_consistency(mask_values: set[MaskValue], hint: str) -> None:
    """Raise UsageError if one id has two colors."""
    palette_values = select_palette_values(mask_values)
    if len({value.id for value in palette_values}) < len(palette_values):
        raise UsageError(f"the masks' palettes differ, so either the ids or the colors could be the classes. {hint}")


def check_instance_masks(examples: list[Example], classes: Classes, hint: str) -> None:
    """Raise UsageError if the masks number their objects: from 1 in each mask, or with a new value for every object."""
    value_sets = [classes.get_example_values(example) - {0} for example in examples]
    counts = [len(values) for values in value_sets]
    example = examples[counts.index(max(counts))]

    is_consecutive = max(counts) >= 5 and all(max(values, default=0) == len(values) for values in value_sets)
    if is_consecutive and len(set(counts)) < 3:  # as if every mask had every class, unless they are many and small
        foreground = read_mask(cast(Path, example.label), example.size, classes.by_color) != 0
        is_consecutive = max(counts) >= 16 and foreground.mean() < 0.7
    is_unique = len(examples) > 2 and max(counts) > 1 and sum(counts) == len(set().union(*value_sets)) >= 16
    if is_consecutive or is_unique:
        raise UsageError(
            f"{example.label} looks like an instance mask, with a value for each of {max(counts)} objects. "
            f"Save all objects of a class with the same value. If the values are classes: {hint}"
        )


def infer_classes(examples: list[Example], ignore: str, hint: str) -> Classes:
    """Each mask value is a class, except the void id 255 or 65535. Raise UsageError if the masks are ambiguous."""
    mask_values = collect_mask_values(examples)
    classes = Classes([], [], by_color=any(value.id == NO_ID for value in mask_values))
    values = sorted(set(map(classes.get_value, mask_values)) - resolve_ignored_values(ignore, classes, examples))

    if not classes.by_color:
        check_palette_consistency(mask_values, hint)

    if len(values) > 2:
        check_instance_masks(examples, classes, hint)
        for value in values:
            check_antialiasing(value, classes, examples, hint)
        if values[-1] in (255, 65535) and not classes.by_color:
            are_gray_levels = not select_palette_values(mask_values) and 1 not in np.diff(values)
            if are_gray_levels:
                raise UsageError(
                    f"the masks contain the gray levels {values}: {values[-1]} could be a class or void. {hint}"
                )
            classes.ignored_values = [values.pop()]
    return replace(classes, names=[classes.format_value(value) for value in values], values=values)


def read_directory_classes(class_file: Path, examples: list[Example], ignore: str) -> Classes:
    """The classes of a user's masks: read from `class_file` if it exists, else inferred from the masks."""
    id_sets = {frozenset(value.id for value in example.label_values) for example in examples}
    foreground_id_sets = {ids - {0} for ids in id_sets} - {frozenset()}
    if foreground_id_sets == {frozenset([1]), frozenset([255])} and not ignore:
        raise UsageError("some masks are 0/1 and others 0/255. Use one encoding, or pass --ignore 255 if 255 is void.")
    if not class_file.exists():
        return infer_classes(examples, ignore, f"List the classes in {class_file}, each with its value.")

    mask_ids = {mask_id for ids in id_sets for mask_id in ids if str(mask_id) != ignore.strip()}
    names, ids, colors = read_class_file(class_file, mask_ids)
    mask_values = collect_mask_values(examples)
    all_have_ids = all(value.id != NO_ID for value in mask_values)
    if colors and not (ids and all_have_ids):
        are_class_indices = all(value.is_gray and value.id in (*range(len(names)), 255) for value in mask_values)
        are_listed_colors = {value.color for value in mask_values} <= set(colors)
        if are_listed_colors or not are_class_indices:
            return Classes(names, colors, by_color=True)

    if not ids:
        check_palette_consistency(mask_values, f"Add each class's id, or its R G B, to {class_file}.")
    is_black_and_white = foreground_id_sets == {frozenset([255])} and not ignore
    if len(names) == 2 and is_black_and_white and ids in ([], [0, 1]):
        ids = [0, 255]
    ids = ids or list(range(len(names)))
    return Classes(names, ids, ignored_values=[] if 255 in ids else [255])
