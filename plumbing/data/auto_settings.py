"""Values for the settings that were left at 0, None or "auto"."""

import math
import os
import re
import statistics
from typing import Any

import numpy as np

from ..config import DEFAULT_SIZE, SCRATCH_BACKBONES, BaseSettings
from ..errors import UsageError
from .classes import IGNORE, Classes
from .datasets import SOURCES
from .examples import Example, check_contrast, get_max_side, infer_intensity_range
from .images import IntensityRange, limit_size
from .sampling import order_by_class_coverage
from .splits import Split

MIN_PATCH_COUNT = 4  # along a side of a transformer's crop
MIN_CLASS_WIDTH = 4  # pixels; downscaling makes no class narrower
MEASURED_MASK_COUNT = 16
MAX_SMALL_SIDE = 448  # pixels; of a longer image, the crop of --small shows a transformer too little context
MAX_SIDE_RATIO = 2  # for an image that is this much larger than every labeled one, the scale is ambiguous


def align_crop_size(crop: int, config: BaseSettings) -> int:
    """For a transformer backbone, round `crop` up to a multiple of the patch size."""
    match = re.search(r"^vit_.*patch(\d+)", config.backbone)
    if not match:
        return crop
    patch_size = int(match[1])
    return max(math.ceil(crop / patch_size), MIN_PATCH_COUNT) * patch_size


def get_source_defaults(config: BaseSettings) -> dict[str, Any]:
    """The automatic values that a named data set's Source specifies. Apply them before `read_split`."""
    source = SOURCES.get(config.dataset)
    defaults: dict[str, Any] = {}
    if config.mirror is None:
        defaults["mirror"] = bool(source and source.mirror)  # a user's classes may differ in direction
    if config.hue_jitter is None:
        defaults["hue_jitter"] = bool(source)  # or in color
    if source is None:
        return defaults

    if config.labeled is None and not config.split:
        defaults["labeled"] = source.label_count
    if source.crop and not config.crop:
        defaults["crop"] = align_crop_size(source.crop, config)
    if source.size and not config.size:
        defaults["size"] = source.size
    return defaults


def infer_padded_size(annotated: list[Example], all_examples: list[Example]) -> int:
    """DEFAULT_SIZE, or less if a few large images would increase the padding of every batch."""
    median_side = statistics.median_low(max(example.size) for example in annotated)
    max_side = get_max_side(all_examples)
    limit = max(MAX_SIDE_RATIO * median_side, 16)
    return min(DEFAULT_SIZE, limit) if max_side > limit else DEFAULT_SIZE


def measure_class_widths(examples: list[Example], classes: Classes) -> np.ndarray:
    """For each class that has a boundary, 2·area / perimeter (a stripe's width) as a fraction of the longer side."""
    class_count = len(classes.names)
    areas = np.zeros(class_count)
    perimeters = np.zeros(class_count)
    for example in examples:
        labels = classes.read_label(example, example.size)
        areas += np.bincount(labels[labels != IGNORE], minlength=class_count) / max(example.size) ** 2
        for first, second in ((labels[1:], labels[:-1]), (labels[:, 1:], labels[:, :-1])):
            is_boundary = first != second
            boundary = np.concatenate([first[is_boundary], second[is_boundary]])
            perimeters += np.bincount(boundary[boundary != IGNORE], minlength=class_count) / max(example.size)
    return 2 * areas[perimeters > 0] / perimeters[perimeters > 0]


def infer_resolving_size(labeled: list[Example], classes: Classes, min_size: int) -> int:
    """The smallest longer side, from `min_size` up, at which every class is MIN_CLASS_WIDTH wide or is not shrunk."""
    max_side = get_max_side(labeled)
    if max_side <= min_size:
        return min_size
    ordered, covering_count = order_by_class_coverage(labeled, classes, stratify=False)
    widths = measure_class_widths(ordered[: max(covering_count, MEASURED_MASK_COUNT)], classes)
    size = math.ceil(MIN_CLASS_WIDTH / widths.min(initial=1))
    return max(min_size, min(size, MAX_SIDE_RATIO * max_side))


def check_image_scale(example: Example, labeled_side: int, size: int) -> None:
    """Raise UsageError if an image could be either a mosaic of training images or a sharper picture of one."""
    side = max(example.size)
    if side > MAX_SIDE_RATIO * labeled_side:
        trained_side = min(labeled_side, size)
        raise UsageError(
            f"{example.image} is {side} pixels long, but the labeled images are at most {labeled_side}. If it has the "
            f"same scale (a mosaic), pass --size {round(side * trained_side / labeled_side)}. If it has the same "
            f"field of view (a higher resolution), pass --size {trained_side}."
        )


def infer_tile_size(config: BaseSettings, examples: list[Example], size: int, crop: int) -> int:
    """The side that holds the largest crop with some room to move, or 0 if the images are not larger."""
    if not config.segmentation:
        return 0
    if config.tile is not None:
        return config.tile
    tile = math.ceil(crop * max(config.zoom, 1.5))
    max_side = min(size, get_max_side(examples))
    return tile if config.dataset not in SOURCES and max_side > max(tile, DEFAULT_SIZE) else 0


def infer_crop_size(config: BaseSettings, annotated: list[Example], size: int) -> int:
    """The median shorter side after downscaling to `size`, rounded down to a multiple of 16 and clamped."""
    median_side = int(statistics.median(min(limit_size(example.size, size)) for example in annotated))
    max_crop = 320 if config.segmentation else 224
    crop = min(max(median_side // 16 * 16, 64), max_crop)
    return align_crop_size(crop, config)


def infer_crop_and_batch_size(config: BaseSettings, annotated: list[Example], size: int) -> tuple[int, int]:
    """On large images, --small takes fewer and larger crops for about the same computation. Flags take precedence."""
    inherited = vars(config).get("inherited", {})
    is_large = config.segmentation and min(size, get_max_side(annotated)) > MAX_SMALL_SIDE
    if config.small and config.transformer and is_large and "crop" in inherited:
        return align_crop_size(168, config), 2 if "batch_size" in inherited else config.batch_size
    return config.crop or infer_crop_size(config, annotated, size), config.batch_size


def infer_settings(
    config: BaseSettings, split: Split, labeled: list[Example], unlabeled: list[Example]
) -> dict[str, Any]:
    """The values that depend on the data. `labeled` and `unlabeled` are the examples selected for training."""
    annotated = split.labeled + split.val  # independent of the seed
    all_examples = labeled + unlabeled + split.val

    if config.white or config.black:
        intensity_range = IntensityRange(config.black, config.white)
    else:
        intensity_range = infer_intensity_range(all_examples)
    for subset in (labeled, unlabeled, split.val):
        check_contrast(subset, intensity_range)

    size = config.size or infer_padded_size(annotated, all_examples)
    is_segmentation_directory = config.segmentation and config.dataset not in SOURCES
    if is_segmentation_directory and (not config.size or "size" in vars(config).get("inherited", {})):
        size = infer_resolving_size(labeled, split.classes, min_size=size)
        typical = sorted(split.val, key=lambda example: max(example.size))[(len(split.val) - 1) // 2]
        check_image_scale(typical, get_max_side(labeled), size)
    crop, batch_size = infer_crop_and_batch_size(config, annotated, size)
    tile = infer_tile_size(config, labeled + unlabeled, size, crop)
    pool_size = len(unlabeled) if config.labeled_ratio and unlabeled else len(labeled) + len(unlabeled)

    weights = config.weights
    if weights == "imagenet" and config.backbone in SCRATCH_BACKBONES:
        weights = "none"
    stem = "small" if crop < 64 and weights == "none" and not config.segmentation else "imagenet"

    return dict(
        data_dir=os.path.abspath(config.data_dir),
        labeled=None if config.split else config.labeled,
        black=intensity_range.black,
        white=intensity_range.white,
        size=size,
        crop=crop,
        batch_size=batch_size,
        tile=tile,
        weights=weights,
        frozen=0.0 if weights == "none" else config.frozen,
        stem=stem if config.stem == "auto" else config.stem,
        steps_per_epoch=config.steps_per_epoch or max(pool_size // batch_size, 100),
        eval_every=config.eval_every or max(1, config.epochs // 10),
    )
