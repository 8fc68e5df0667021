"""Predicting in overlapping windows, so that memory does not grow with classes × pixels."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..config import DEFAULT_SIZE, BaseSettings
from ..data.loading import Batch
from ..data.tiles import list_spans

MAX_WINDOW_SIDE = 2048
MAX_WINDOW_LOGITS = 2**27
OVERLAP = 1 / 6  # of a window's side. Each of two neighboring windows discards its half of the overlap


class Prediction(NamedTuple):
    """Both are shaped like the labels: [B] or [B, H, W]."""

    classes: Tensor
    confidence: Tensor  # the probability of that class


class Window(NamedTuple):
    """A window along one axis."""

    inputs: slice  # its pixels in the network's input
    outputs: slice  # the pixels of the full-size prediction that it provides
    positions: Tensor  # where each of those is in the window, in input pixels


def get_window_side(class_count: int, config: BaseSettings) -> int:
    """The size of a training image or tile, within the limits for memory."""
    trained_side = max(config.tile or config.size, DEFAULT_SIZE)
    return min(trained_side, MAX_WINDOW_SIDE, math.isqrt(MAX_WINDOW_LOGITS // class_count))


def iterate_windows(input_length: int, output_length: int, side: int, device: torch.device) -> Iterator[Window]:
    spans = list_spans(input_length, side, round(side * (1 - OVERLAP)))
    scale = output_length / input_length
    midpoints = [round(scale * (first.stop + second.start) / 2) for first, second in itertools.pairwise(spans)]
    for span, (start, stop) in zip(spans, itertools.pairwise([0, *midpoints, output_length]), strict=True):
        positions = (torch.arange(start, stop, device=device) + 0.5) / scale - 0.5 - span.start
        yield Window(span, slice(start, stop), positions.clamp(0, span.stop - span.start - 1))


def interpolate_logits(logits: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Bilinear interpolation at those positions. Columns are slower to index, so they go first, on few rows."""
    first_row = int(rows[0])
    logits = logits[:, :, first_row : int(rows[-1]) + 2]
    left = columns.long().expand(*logits.shape[:3], -1)
    right = (columns.long() + 1).clamp(max=logits.shape[3] - 1).expand_as(left)
    logits = logits.gather(3, left).lerp_(logits.gather(3, right), columns.frac())

    top = rows.long() - first_row
    bottom = (top + 1).clamp(max=logits.shape[2] - 1)
    return logits.index_select(2, top).lerp_(logits.index_select(2, bottom), rows.frac()[:, None])


def find_top_classes(logits: Tensor) -> Prediction:
    """What logits.softmax(1).max(1) gives for [B, C, H, W], by operations that a CPU vectorizes."""
    class_count = logits.shape[1]
    ratios = (logits - logits.amax(1, keepdim=True)).exp_()  # of each probability to the highest
    confidence = 1 / ratios.sum(1)
    descending = torch.arange(class_count, 0, -1, device=logits.device).float()[:, None, None]
    return Prediction(class_count - ratios.floor_().mul_(descending).amax(1), confidence)


def write_window(prediction: Prediction, logits: Tensor, rows: Window, columns: Window, is_resized: bool) -> None:
    """Upsample the window's logits and take their softmax, a few rows at a time."""
    max_elements = 2**24 if logits.is_cuda else 2**19  # on a CPU, a chunk fits in the cache
    row_count = max(1, max_elements // (math.prod(logits.shape[:2]) * len(columns.positions)))
    for index, positions in enumerate(rows.positions.split(row_count)):
        first_row = rows.outputs.start + index * row_count
        if is_resized:
            chunk = interpolate_logits(logits, positions, columns.positions)
        else:
            chunk = logits.narrow(2, first_row - rows.inputs.start, len(positions))
            chunk = chunk.narrow(3, columns.outputs.start - columns.inputs.start, len(columns.positions))

        region = slice(None), slice(first_row, first_row + len(positions)), columns.outputs
        prediction.classes[region], prediction.confidence[region] = find_top_classes(chunk)


def predict_in_windows(
    predict_logits: Callable[[Batch], Tensor], batch: Batch, class_count: int, config: BaseSettings
) -> Prediction:
    """A prediction at the size of `batch.labels`. An image that fits in a window takes a single forward pass."""
    if not config.segmentation:
        confidence, classes = predict_logits(batch).softmax(1).max(1)
        return Prediction(classes, confidence)

    input_shape = batch.images.shape[1:3]
    output_shape = batch.labels.shape[1:]
    side = get_window_side(class_count, config)
    row_windows = iterate_windows(input_shape[0], output_shape[0], side, batch.labels.device)
    column_windows = iterate_windows(input_shape[1], output_shape[1], side, batch.labels.device)

    prediction = Prediction(*(torch.empty_like(batch.labels, dtype=dtype) for dtype in (torch.uint8, torch.float16)))
    for rows, columns in itertools.product(row_windows, column_windows):
        logits = predict_logits(batch._replace(images=batch.images[:, rows.inputs, columns.inputs]))
        write_window(prediction, logits, rows, columns, is_resized=input_shape != output_shape)
        del logits  # before the next window's are allocated
    return prediction
