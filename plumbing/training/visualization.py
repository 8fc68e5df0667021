"""samples.png and step.png."""

import itertools
import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont, ImageOps
from torch import Tensor

from ..config import BaseSettings
from ..data.classes import IGNORE, Classes
from ..data.examples import Example
from ..data.loading import Batch, BatchDecoder
from ..files import atomic_write
from ..models.windows import Prediction

COLUMN_COUNT = 6
TILE_SIZE = 144
TITLE_WIDTH = 110
LEGEND_LINE_HEIGHT = 17
Tile = np.ndarray | str


class StepViews(NamedTuple):
    """A step's inputs and targets. Targets are probabilities, or class indices with IGNORE where there is none."""

    weak_images: Tensor
    valid: Tensor
    targets: Tensor
    student_inputs: Tensor
    mix: tuple[Tensor, ...]  # empty, or each image's labels, the labels mixed into them, and the mix mask


def save_grid(rows: dict[str, list[Tile]], path: Path) -> None:
    heights = [40 if isinstance(tiles[0], str) else TILE_SIZE for tiles in rows.values()]
    grid = Image.new("RGB", (TITLE_WIDTH + TILE_SIZE * max(map(len, rows.values())), sum(heights)), "white")
    draw = ImageDraw.Draw(grid)
    font = ImageFont.load_default(14)

    top = 0
    for (title, tiles), height in zip(rows.items(), heights, strict=True):
        draw.text((4, top + height // 2 - 8), title, "black", font)
        for column, tile in enumerate(tiles):
            left = TITLE_WIDTH + column * TILE_SIZE
            if isinstance(tile, str):
                center = left + TILE_SIZE // 2, top + height // 2
                draw.text(center, tile[:40], "black", font, anchor="mm", align="center")
            else:
                size = TILE_SIZE - 4, TILE_SIZE - 4
                grid.paste(
                    ImageOps.pad(Image.fromarray(tile), size, Image.Resampling.BOX, "white"), (left + 2, top + 2)
                )
        top += height
    with atomic_write(path) as file:
        grid.save(file, "PNG", compress_level=1)


def create_label_tiles(labels: Tensor, classes: Classes) -> list[Tile]:
    """Masks in the class colors, white where there is no label; or class names."""
    indices = labels.short().clamp(min=-1).cpu().numpy()
    if labels.dim() == 1:
        return [[*classes.names, "none"][index] for index in indices]
    palette = np.vstack([classes.create_palette(), np.full((1, 3), 255, np.uint8)])
    return list(palette[indices])


def create_legend_tiles(class_indices: list[int], classes: Classes) -> list[Tile]:
    """The color and the name of each of those classes, or of as many as fit in one row of tiles."""
    side = TILE_SIZE - 4
    palette = classes.create_palette()
    tiles: list[Tile] = []
    for indices in itertools.batched(class_indices, side // LEGEND_LINE_HEIGHT):
        tile = Image.new("RGB", (side, side), "white")
        draw = ImageDraw.Draw(tile)
        for line, index in enumerate(indices):
            top = line * LEGEND_LINE_HEIGHT
            draw.rectangle((0, top + 2, 12, top + 14), tuple(palette[index].tolist()), "black")
            draw.text((17, top), classes.names[index], "black", ImageFont.load_default(14))
        tiles.append(np.asarray(tile))
    return tiles[:COLUMN_COUNT]


def create_image_tiles(images: Tensor) -> list[Tile]:
    """Normalized images are rescaled to [0, 1]."""
    images = images.float().cpu()
    low = images.amin((1, 2, 3), keepdim=True).clamp(max=0)
    high = images.amax((1, 2, 3), keepdim=True).clamp(min=1)
    return list((255 * (images - low) / (high - low)).byte().permute(0, 2, 3, 1).numpy())


def mix_tiles(first_tiles: list[Tile], second_tiles: list[Tile], masks: np.ndarray) -> list[Tile]:
    tiles: list[Tile] = []
    for first, second, mask in zip(first_tiles, second_tiles, masks[..., None], strict=True):
        weight = mask.mean()
        if isinstance(first, np.ndarray):
            tiles.append((mask * first + (1 - mask) * second).astype(np.uint8))
        elif weight > 0.995:
            tiles.append(first)
        else:
            tiles.append(f"{first[:12]} ({weight:.0%})\n{second[:12]} ({1 - weight:.0%})")
    return tiles


def draw_step(views: StepViews, classes: Classes, image_count: int, path: Path) -> None:
    """The last `image_count` images of the batch, or as many of them as fit."""
    weak_images, valid, targets, student_inputs = (part[-min(image_count, COLUMN_COUNT) :].cpu() for part in views[:4])
    rows = {"weak view": create_image_tiles(weak_images)}

    if targets.is_floating_point():
        confidence, labels = targets.float().max(1)
        rows["target"] = create_label_tiles(labels.where(valid > 0, -1), classes)
        if confidence.dim() == 1:
            rows["confidence"] = [f"{value:.0%}" for value in confidence * valid]
        else:
            rows["confidence"] = create_image_tiles((confidence * valid)[:, None].expand(-1, 3, -1, -1))
    else:
        rows["label"] = create_label_tiles(targets, classes)

    rows["student's view"] = create_image_tiles(student_inputs)
    if views.mix:
        *label_pair, mask = (part[-len(weak_images) :].cpu() for part in views.mix)
        first_tiles, second_tiles = (create_label_tiles(labels, classes) for labels in label_pair)
        rows["mixed target"] = mix_tiles(first_tiles, second_tiles, mask.float().numpy())
    save_grid(rows, path)


def draw_samples(
    predict: Callable[[Batch], Prediction], val: list[Example], classes: Classes, config: BaseSettings, path: Path
) -> None:
    """Evenly spaced images of `val`, their ground truth and the predictions."""
    rows: dict[str, list[Tile]] = {"name": [], "image": [], "truth": [], "prediction": []}
    shown_classes = set()
    for example in val[:: max(1, len(val) // COLUMN_COUNT)][:COLUMN_COUNT]:
        batch = BatchDecoder([example], classes, config, training=True).decode_batch([0])  # downscales the mask too
        rows["name"].append(textwrap.fill(example.name[-34:], 17))
        rows["image"].append(batch.images[0].numpy())
        rows["truth"] += create_label_tiles(batch.labels, classes)
        predicted = predict(batch.to(torch.device(config.device))).classes
        rows["prediction"] += create_label_tiles(predicted, classes)
        shown_classes |= {*batch.labels.unique().tolist(), *predicted.unique().tolist()}
    if config.segmentation:
        rows["classes"] = create_legend_tiles(sorted(shown_classes - {IGNORE}), classes)
    save_grid(rows, path)
