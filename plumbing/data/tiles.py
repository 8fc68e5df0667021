"""Cutting large training images into tiles, so that a step's time and memory depend on the crop and not the image."""

import math
from collections import Counter

import numpy as np

from ..config import BaseSettings
from .classes import IGNORE, Classes
from .examples import Example
from .images import limit_size

MIN_CLASS_FREQUENCY = 0.5  # a class in a smaller fraction of the labeled tiles is oversampled
MAX_REPEAT_COUNT = 100


def list_spans(length: int, side: int, max_stride: int) -> list[slice]:
    """Evenly spaced spans of `side` pixels that cover `length`, or one span if `length` is shorter."""
    last_start = max(0, length - side)
    starts = np.linspace(0, last_start, math.ceil(last_start / max_stride) + 1).round().astype(int).tolist()
    return [slice(start, start + min(side, length)) for start in starts]


def cut_tiles(example: Example, max_side: int, side: int, max_stride: int) -> list[Example]:
    """The tiles of the image, after it is downscaled to a longer side of `max_side`."""
    width, height = limit_size(example.size, max_side)
    size = min(width, side), min(height, side)
    return [
        Example(example.name, example.image, example.label, size, parent=example, region=(rows, columns))
        for rows in list_spans(height, side, max_stride)
        for columns in list_spans(width, side, max_stride)
    ]


def tile_unlabeled(examples: list[Example], config: BaseSettings) -> list[Example]:
    if not config.tile:
        return examples
    return [tile for example in examples for tile in cut_tiles(example, config.size, config.tile, config.tile)]


def tile_labeled(examples: list[Example], classes: Classes, config: BaseSettings) -> list[Example]:
    """Tiles overlap by half, since crops rarely reach a tile's edge. Those that contain a rare class are repeated."""
    if not config.tile:
        return examples

    class_sets: dict[Example, set[int]] = {}
    for example in examples:
        labels = classes.read_label(example, limit_size(example.size, config.size))
        for tile in cut_tiles(example, config.size, config.tile, config.tile // 2):
            class_sets[tile] = set(np.unique(labels[tile.region]).tolist()) - {IGNORE}

    tile_counts = Counter(class_index for class_set in class_sets.values() for class_index in class_set)
    tiles = []
    for tile, class_set in class_sets.items():
        if class_set:
            frequency = min(tile_counts[class_index] for class_index in class_set) / len(class_sets)
            tiles += [tile] * min(math.ceil(MIN_CLASS_FREQUENCY / frequency), MAX_REPEAT_COUNT)
    return tiles
