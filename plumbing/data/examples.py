"""An image with its label, and the validation of every file before training."""

import hashlib
import statistics
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from ..errors import UsageError
from . import images
from .file_cache import map_files
from .images import IntensityRange, MaskValue, Size


@dataclass(eq=False, slots=True)
class Example:
    """An image and its label: a mask, a class index or None. `inspect_files` sets most other fields."""

    name: str
    image: Path | np.ndarray
    label: Path | np.ndarray | int | None = None
    size: Size = (0, 0)  # after applying the EXIF orientation
    intensity_range: IntensityRange | None = None  # only for a single-channel image of more than 8 bits
    max_high_byte: int | None = None  # only for 16-bit color, of which Pillow reads the high byte
    has_fourth_band: bool = False  # that holds data and not transparency
    digest: int = 0  # of the image file, to detect duplicates
    thumbnail: bytes = b""  # to detect near-duplicates
    subdirectory: str = ""  # the first one below images/, unlabeled/ or the class directory
    label_digest: int = 0
    label_values: list[MaskValue] = field(default_factory=list)  # the distinct values in the label
    parent: "Example | None" = None  # for a tile: its image,
    region: tuple[slice, ...] = ()  # and its rows and columns in that image, after downscaling

    def without_label(self) -> Self:
        return replace(self, label=None, label_digest=0, label_values=[])


class Listing(NamedTuple):
    """A data set's examples, before they are inspected."""

    train: list[Example]  # with or without labels
    val: list[Example]  # empty if a subset of `train` must be held out
    names: list[str]  # the class names, if they are known without reading masks


def get_max_side(examples: Iterable[Example]) -> int:
    return max(max(example.size) for example in examples)


def compute_file_digest(path: Path) -> int:
    """The first 8 bytes of the file's SHA-1, as an int64."""
    return int.from_bytes(hashlib.sha1(path.read_bytes()).digest()[:8], signed=True)


def describe_image(path: Path) -> dict[str, Any]:
    """Values for the fields of an Example."""
    image, size = images.open_image(path, min_side=8 * images.THUMBNAIL_SIDE)
    intensity_range = images.measure_intensity_range(image, path) if images.has_high_bit_depth(image) else None
    return dict(
        size=size,
        digest=compute_file_digest(path),
        intensity_range=intensity_range and tuple(intensity_range),
        max_high_byte=int(np.asarray(image.convert("RGB")).max()) if image.info["is_16_bit_color"] else None,
        has_fourth_band=images.has_fourth_band(image),
        thumbnail=images.create_thumbnail(image, intensity_range),
    )


def describe_mask(path: Path) -> tuple[Size, list[tuple[int, ...]], int]:
    """Its size, its distinct values and its digest."""
    mask = images.open_mask(path)
    return mask.size, [tuple(value) for value in images.list_mask_values(mask, path)], compute_file_digest(path)


def inspect_labels(examples: list[Example]) -> None:
    """Like `inspect_images`, which must come first."""
    paths = {example: example.label for example in examples if isinstance(example.label, Path)}
    descriptions = map_files(describe_mask, list(paths.values()), "checking masks")
    for example, (size, values, digest) in zip(paths, descriptions, strict=True):
        if size != example.size:
            raise UsageError(
                f"{example.label} is {size} but its image is {example.size} as displayed. Save both at the same size."
            )
        example.label_values = [MaskValue(*value) for value in values]
        example.label_digest = digest

    for example in examples:
        if isinstance(example.label, np.ndarray):
            example.label_values = [MaskValue(value, value) for value in np.unique(example.label).tolist()]
        elif example.label is not None and not isinstance(example.label, Path):
            class_index = int(example.label)  # it may be a NumPy integer
            example.label = class_index
            example.label_digest = class_index
            example.label_values = [MaskValue(class_index, class_index)]


def inspect_images(examples: list[Example]) -> None:
    """Decode every image once, to set each example's metadata and to report invalid files early."""
    paths = {}
    for example in examples:
        if isinstance(example.image, Path):
            paths[example] = example.image
        elif example.image.dtype == np.uint8 and example.image.shape[2:] in ((), (3,)):
            example.size = example.image.shape[1], example.image.shape[0]
        else:
            raise UsageError(f"the image {example.name} must be a uint8 NumPy array of shape [H, W] or [H, W, 3].")

    descriptions = map_files(describe_image, list(paths.values()), "checking images")
    for example, description in zip(paths, descriptions, strict=True):
        for name, value in description.items():
            setattr(example, name, value)
        example.intensity_range = example.intensity_range and IntensityRange(*example.intensity_range)

    maxima = {example.image: example.max_high_byte for example in examples if example.max_high_byte is not None}
    if maxima and max(maxima.values()) < 64:
        raise UsageError(
            f"{next(iter(maxima))} is 16-bit color that uses only the low bits, and would be read as nearly black. "
            "Save such images in 8 bits, or scale them to the full 16-bit range."
        )


def inspect_files(examples: list[Example]) -> None:
    inspect_images(examples)
    inspect_labels(examples)


def infer_intensity_range(examples: Iterable[Example]) -> IntensityRange:
    """One range for all high-bit-depth images: 0 to 1, or 8, 12 or 16 bits, if they span a quarter of it.

    Otherwise it is the union of their ranges.
    """
    ranges = [example.intensity_range for example in examples if example.intensity_range]
    if not ranges:
        return IntensityRange(0, 0)
    low = min(image_range.black for image_range in ranges)
    high = max(image_range.white for image_range in ranges)
    for white in (1, 255, 4095, 65535):
        if low >= 0 and high <= white and high - low >= white / 4:
            return IntensityRange(0, white)
    return IntensityRange(low, high if high > low else low + 1)


def check_contrast(examples: Iterable[Example], intensity_range: IntensityRange) -> None:
    """Raise UsageError if `intensity_range` leaves the median high-bit-depth image fewer than 8 gray levels."""
    black, white = intensity_range
    contrasts = []
    for example in examples:
        image_range = example.intensity_range
        if image_range and image_range.black < image_range.white:
            low, high = np.clip(image_range, black, white)
            level_count = 255 * (high - low) / (white - black)
            contrasts.append((level_count, str(example.image), image_range))
    if not contrasts:
        return

    level_count, path, median_range = statistics.median_high(contrasts)
    if level_count < 8:
        raise UsageError(
            f"{path} has values from {median_range.black:g} to {median_range.white:g}, and would be blank in the "
            f"range from {black:g} to {white:g}. Pass --black and --white, or rescale the images."
        )
