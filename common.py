"""What the papers take for granted, in five sections: data, augmentation, networks, training, evaluation.

Nothing here depends on a method. Classification and segmentation share every function: logits are [B, C] or
[B, C, H, W], and labels are [B] or [B, H, W]. What no paper mentions (files, flags, checkpoints, speed) is in
plumbing/, which you can use without reading. torchvision is imported where it is used, so that --help is fast.

The data flow: `load_data` splits the files, `Data.iterate_batches` yields uint8 batches, `create_weak_view` crops
them, `create_noisy_input` or `create_strong_view` perturbs them, and `Network` returns logits. On a first reading,
skip what your script does not call: the ensemble buffer is for Temporal Ensembling, and ConvNet13 is for CIFAR-10.

A script's Config inherits from `Settings`; --help lists every setting, and a run prints its own. The defaults:
    seed=0, horizontal flips (on named data sets), and no other augmentation, dropout, weight decay or Dice loss
    the unlabeled images are all other training images (for VOC, those in its one archive; SBD is not needed)
    an epoch is one pass over them, but at least 100 steps, and the networks are evaluated about ten times in a run
    "imagenet" weights are torchvision's V1, and images are normalized as those expect
    networks run in 16 bits where the device supports it; weights and losses stay in fp32

A `Run` does the bookkeeping around a step:
    run.iterate_epochs(), run.step, run.progress    the remaining epochs; the step count; its fraction of the run
    run.log_step(...), run.end_epoch(...)           average the losses; evaluate the networks and save a checkpoint
    run.record_views(...)                           keep a step's inputs and targets for step.png
    @run.compiled, @run.graphed                     torch.compile and a CUDA graph. They change only the speed
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer

from plumbing.baselines import BASELINES
from plumbing.cli import read_flags
from plumbing.config import BaseSettings, flag
from plumbing.data.auto_settings import infer_settings
from plumbing.data.classes import IGNORE
from plumbing.data.datasets import SOURCES, Source
from plumbing.data.examples import Example, Listing
from plumbing.data.loading import Batch, ImageStore, create_validation_batches
from plumbing.data.sampling import shuffle_examples
from plumbing.data.splits import Split, read_split
from plumbing.data.tiles import tile_labeled, tile_unlabeled
from plumbing.errors import UsageError, handle_usage_errors
from plumbing.models.atrous import accelerate_atrous_convolutions
from plumbing.models.custom_network import CustomNetwork, NetworkFactory
from plumbing.models.transformer import VisionTransformer, get_mean_std
from plumbing.models.weights import create_torchvision_resnet, freeze_blocks
from plumbing.models.windows import Prediction, predict_in_windows
from plumbing.recipes import Recipes, Settings
from plumbing.training.initialization import is_resuming, load_initial_weights, prepare_settings, read_stored_split
from plumbing.training.metrics import ConfusionMatrix
from plumbing.training.performance import evaluation_mode, update_ema
from plumbing.training.precision import DTYPES
from plumbing.training.report import Result
from plumbing.training.run import Run

# The plumbing that scripts and forks use.
__all__ = ["BASELINES", "IGNORE", "SOURCES", "Batch", "Example", "Listing", "Recipes", "Result", "Run", "Settings"]
__all__ += ["Source", "UsageError", "flag", "handle_usage_errors", "read_flags", "update_ema"]

# ======================================================= Data =======================================================


def load_data(config: BaseSettings) -> Data:
    """Keep `config.labeled` labels and hide the rest. They are dropped here, so that no later code can read one."""
    prepare_settings(config)
    stored = read_stored_split(config)  # empty unless this run continues another
    split = read_split(config, stored)  # lists of Examples, each an image and its label; `val` overlaps no other list

    # The labeled examples are shuffled by the seed, such that the first few cover every class.
    labeled_count = len(split.labeled) if config.split or config.labeled is None else config.labeled
    labeled = split.labeled[:labeled_count]
    unlabeled = split.unlabeled
    if not config.unlabeled:
        unlabeled = unlabeled + [example.without_label() for example in split.labeled[labeled_count:]]
    if config.pool:
        unlabeled = shuffle_examples(unlabeled, config.seed)[: config.pool]

    config.set_inferred(**infer_settings(config, split, labeled, unlabeled))  # those left at 0 or "auto"
    return Data(config, split._replace(labeled=labeled, unlabeled=unlabeled), stored.training_digests)


class Data:
    """A split data set. An image's index is its position in `labeled + unlabeled`."""

    def __init__(self, config: BaseSettings, split: Split, pretraining_digests: frozenset[int]) -> None:
        self.config = config
        self.device = torch.device(config.device)
        self.classes = split.classes
        self.class_count = len(split.classes.names)
        self.labeled = sorted(split.labeled, key=lambda example: example.name)
        self.unlabeled = sorted(split.unlabeled, key=lambda example: example.name)
        self.val = split.val
        self.pretraining_digests = pretraining_digests

        # Large images are cut into tiles, each of which counts as an image from here on.
        labeled = tile_labeled(self.labeled, self.classes, config)
        unlabeled = tile_unlabeled(self.unlabeled, config)
        self.labeled_indices = range(len(labeled))
        self.image_count = len(labeled) + len(unlabeled)

        # A batch is `labeled_batch_size` labeled images, then `config.batch_size` images from the pool.
        self.labeled_batch_size = 0
        if config.labeled_ratio:
            self.labeled_batch_size = max(2, round(config.labeled_ratio * config.batch_size))

        # The pool is the unlabeled images. If there are none, or if --labeled-ratio is 0, it is all images.
        self.pool_indices = range(self.image_count)
        labeled_from_pool = config.batch_size * len(labeled) / self.image_count
        if self.labeled_batch_size and unlabeled:
            self.pool_indices = range(len(labeled), self.image_count)
            labeled_from_pool = 0
        total_batch_size = self.labeled_batch_size + config.batch_size
        self.labeled_fraction = (self.labeled_batch_size + labeled_from_pool) / total_batch_size

        # The store decodes images to uint8: downscaled to `config.size` for segmentation, else to `config.crop`.
        needs_unlabeled = config.zca or not config.supervised  # whitening needs many images
        self.store = ImageStore(labeled + unlabeled if needs_unlabeled else labeled, self.classes, config)
        self.val_batches = create_validation_batches(self.val, self.classes, config)

        self.normalize = Normalize(config).to(self.device)
        if config.zca:
            self.normalize.fit_zca(to_float_images(self.store.get_first(50_000).images))

    def sample_indices(self, indices: range, batch_size: int, epoch: int, stream: int = 0) -> np.ndarray:
        """[steps, batch_size] from an endless series of shuffled passes. It depends only on the seed and the epoch."""
        sample_count = self.config.steps_per_epoch * batch_size
        first_pass, offset = divmod(epoch * sample_count, len(indices))
        last_pass = first_pass + (offset + sample_count) // len(indices)

        seeds = [[self.config.seed, stream, pass_index] for pass_index in range(first_pass, last_pass + 1)]
        passes = np.concatenate([self.store.shuffle_indices(indices, seed) for seed in seeds])
        return passes[offset : offset + sample_count].reshape(self.config.steps_per_epoch, batch_size)

    def iterate_batches(self, epoch: int) -> Iterator[Batch]:
        """A Batch has uint8 images [B, H, W, 3], their labels (IGNORE if there is none), sizes and indices."""
        if self.config.supervised:
            batch_size = self.labeled_batch_size or self.config.batch_size
            return self.store.iterate_batches(self.sample_indices(self.labeled_indices, batch_size, epoch))

        from_labeled = self.sample_indices(self.labeled_indices, self.labeled_batch_size, epoch)
        from_pool = self.sample_indices(self.pool_indices, self.config.batch_size, epoch, stream=len(self.labeled))
        return self.store.iterate_batches(np.hstack([from_labeled, from_pool]))

    def evaluate(self, network: nn.Module) -> Metrics:
        metrics = Metrics(self.class_count, self.config)
        for batch in self.val_batches:
            batch = batch.to(self.device)
            metrics.update(self.predict_labels(network, batch), batch.labels)
        return metrics

    def predict_labels(self, network: nn.Module, batch: Batch) -> Prediction:
        """Classes and confidence at the labels' original size. A large image takes several overlapping windows."""
        predict = partial(predict_logits, network, self.normalize)
        return predict_in_windows(predict, batch, self.class_count, self.config)


# =================================================== Augmentation ===================================================
# Each function takes a whole batch on the device, [B, 3, H, W] in [0, 1], and samples its parameters per image.


class View(NamedTuple):
    images: Tensor  # [B, 3, H, W]
    labels: Tensor  # [B] or [B, H, W]; IGNORE where there is none
    valid: Tensor  # shaped like labels: 0 on padding, 1 elsewhere
    center: Tensor  # [B, 2]: the crop's x and y in its image, whose edges are at -1 and 1
    extent: Tensor  # [B, 2]: the crop's size as a fraction of its image's; the width is negative if flipped
    angle: Tensor  # [B]: the crop's rotation, in radians

    def split(self, first_count: int) -> tuple[View, View]:
        return View(*(part[:first_count] for part in self)), View(*(part[first_count:] for part in self))


def to_float_images(images: Tensor) -> Tensor:
    return images.permute(0, 3, 1, 2) / 255


def sample_uniform(images: Tensor, low: float = 0, high: float = 1) -> Tensor:
    """[B, 1, 1, 1]: one random number per image."""
    return low + (high - low) * torch.rand(len(images), 1, 1, 1, device=images.device)


def apply_with_probability(probability: float, transformed: Tensor, images: Tensor) -> Tensor:
    return torch.where(sample_uniform(images) < probability, transformed, images)


def create_pixel_grid(height: int, width: int, device: torch.device) -> Tensor:
    """[H, W, 2]: x and y of each pixel's center, with the edges at -1 and 1."""
    x, y = ((torch.arange(side, device=device) + 0.5) * 2 / side - 1 for side in (width, height))
    return torch.stack(torch.meshgrid(x, y, indexing="xy"), dim=-1)


def rotate_grid(grid: Tensor, angle: Tensor) -> Tensor:
    """[B, H, W, 2]: the grid's points, rotated about the origin by each of the B angles."""
    x, y = grid.unbind(-1)
    cos = angle.cos()[:, None, None]
    sin = angle.sin()[:, None, None]
    return torch.stack([x * cos - y * sin, x * sin + y * cos], dim=-1)


def create_crop_grid(center: Tensor, extent: Tensor, angle: Tensor, side: int) -> Tensor:
    """[B, side, side, 2]: the position of each pixel of a crop in its image."""
    grid = rotate_grid(create_pixel_grid(side, side, center.device), angle)
    return center[:, None, None] + extent[:, None, None] * grid


def sample_grid(maps: Tensor, grid: Tensor) -> Tensor:
    """Bilinear interpolation at the grid's points. Outside the map, the border repeats."""
    return F.grid_sample(maps, grid, padding_mode="border", align_corners=False)


# The weak view transforms pixels and labels together. All forward passes of a step share it.


def create_weak_view(batch: Batch, data: Data) -> View:
    config = data.config
    images = to_float_images(batch.images)
    labels = batch.labels.long()
    if config.segmentation:
        return random_scale_crop_flip(images, labels, batch.sizes, config)

    if config.mirror:
        images = apply_with_probability(0.5, images.flip(3), images)
    images = random_translate(images, config.weak_shift)
    origin = torch.zeros_like(batch.sizes).float()
    return View(images, labels, torch.ones_like(labels).float(), center=origin, extent=origin + 1, angle=origin[:, 0])


def random_scale_crop_flip(images: Tensor, labels: Tensor, sizes: Tensor, config: BaseSettings) -> View:
    """A random crop of each image. The images have their own `sizes`, in the top left corner of the batch."""
    # Sample the crop's geometry. Upscaling the image is the same as shrinking the crop.
    scale = sample_uniform(images, 1 / config.zoom, config.zoom).view(-1, 1)
    extent = config.crop / (sizes * scale)
    center = (2 * torch.rand_like(extent) - 1) * (1 - extent)
    if config.mirror:  # a negative width reads right to left
        direction = torch.where(sample_uniform(images).view(-1) < 0.5, -1, 1)
        extent = torch.stack([extent[:, 0] * direction, extent[:, 1]], dim=1)
    angle = torch.zeros_like(extent[:, 0])
    if config.rotate:
        angle = sample_uniform(images, -config.rotate, config.rotate).view(-1).deg2rad()

    # The source of each pixel of the crop, in its image's pixels. What is outside the image is padding.
    grid = create_crop_grid(center, extent, angle, config.crop)
    valid = (grid.abs() < 1).all(-1)
    sizes = sizes[:, None, None]
    x, y = ((grid + 1) / 2 * sizes).clamp(min=0.5).minimum(sizes - 0.5).unbind(-1)

    # Colors are interpolated. Labels take the nearest pixel, so that no new class appears.
    _, _, height, width = images.shape
    images = sample_grid(images, torch.stack([x / width, y / height], dim=-1) * 2 - 1)
    batch_indices = torch.arange(len(labels), device=labels.device)[:, None, None]
    labels = labels[batch_indices, y.long(), x.long()]
    return View(images * valid[:, None], labels.where(valid, IGNORE), valid.float(), center, extent, angle)


# Noise never changes a label, so each forward pass can sample its own.


def create_noisy_input(images: Tensor, data: Data) -> Tensor:
    """A network's input: normalized, with the noise that the settings enable."""
    config = data.config
    if config.jitter:
        images = color_jitter(images, config.hue_jitter)
    if config.warp and not config.segmentation:
        images = random_affine(images, config.warp)
    if config.cutout and not config.segmentation:
        images = apply_cutout(images, config.cutout, config.cutout_bars)

    images = data.normalize(images)
    if not config.segmentation:
        images = random_translate(images, config.shift)
    if config.noise:
        images = images + config.noise * torch.randn(images.shape, device=images.device)
    return images


def create_strong_view(images: Tensor, data: Data) -> Tensor:
    """Color jitter and blur. For classification, also RandAugment-like operations and Cutout.

    `jitter`, `warp` and `cutout` apply here even if they are None, and do not if they are False or 0.
    """
    config = data.config
    has_jitter = config.jitter is not False
    x = color_jitter(images, config.hue_jitter) if has_jitter else images
    if config.segmentation:
        return apply_with_probability(0.5, gaussian_blur(x), x)

    if has_jitter and config.hue_jitter:
        levels = 2 ** sample_uniform(x, 2, 5).round()
        x = apply_with_probability(0.15, (x * levels).round() / levels, x)  # posterize
        x = apply_with_probability(0.15, torch.where(x > sample_uniform(x, 0.3, 1), 1 - x, x), x)  # solarize
    sharpened = clip_colors(gaussian_blur(x).lerp(x, sample_uniform(x, 0, 3)), config.hue_jitter)
    x = apply_with_probability(0.3, sharpened, x)
    if config.warp != 0:
        x = apply_with_probability(0.7, random_affine(x, strength=1), x)
    if config.cutout != 0:
        x = apply_cutout(x, max_area=0.15, bars=config.cutout_bars)
    return x


def random_translate(images: Tensor, max_shift: int) -> Tensor:
    """Translate by whole pixels, with reflection padding."""
    if not max_shift:
        return images
    batch_size, _, side, _ = images.shape
    offsets = torch.randint(-max_shift, max_shift + 1, (2, batch_size, 1), device=images.device)
    indices = (torch.arange(side, device=images.device) + offsets).abs()
    y, x = (side - 1 - (side - 1 - indices).abs()).clamp(min=0)  # each abs() reflects at one edge
    batch_indices = torch.arange(batch_size, device=images.device)[:, None, None]
    return images.permute(0, 2, 3, 1)[batch_indices, y[:, :, None], x[:, None, :]].permute(0, 3, 1, 2)


def random_affine(images: Tensor, strength: float) -> Tensor:
    """Rotate, shear, scale and translate."""
    angle = strength * sample_uniform(images, -0.5, 0.5)  # radians
    shear = strength * sample_uniform(images, -0.3, 0.3)
    scale = sample_uniform(images, 1 - 0.2 * strength, 1 + 0.2 * strength)
    shift_x = strength * sample_uniform(images, -0.25, 0.25)
    shift_y = strength * sample_uniform(images, -0.25, 0.25)

    x, y = create_pixel_grid(images.shape[2], images.shape[3], images.device).split(1, dim=-1)
    source_x = scale * (x * angle.cos() - y * (angle.sin() + shear)) + shift_x
    source_y = scale * (x * angle.sin() + y * angle.cos()) + shift_y
    return sample_grid(images, torch.cat([source_x, source_y], dim=3))


def apply_cutout(images: Tensor, max_area: float, bars: bool = False) -> Tensor:
    """Cutout: fill a random box of at most `max_area` of the image with 0.5. `bars` are longer, of any intensity."""
    box = sample_box_mask(images, 0, max_area, max_log_stretch=1.2 if bars else 0.4)
    return torch.where(box[:, None] > 0, sample_uniform(images) if bars else 0.5, images)


def to_grayscale(images: Tensor) -> Tensor:
    return 0.299 * images[:, :1] + 0.587 * images[:, 1:2] + 0.114 * images[:, 2:]


def clip_colors(images: Tensor, hue_jitter: bool | None) -> Tensor:
    """To [0, 1]. Clipping one channel turns bright orange into yellow, so without `hue_jitter` all three are scaled."""
    if hue_jitter:
        return images.clamp(0, 1)
    return images.clamp(min=0) / images.amax(1, keepdim=True).clamp(min=1)


def color_jitter(images: Tensor, hue_jitter: bool | None = True) -> Tensor:
    """Random brightness, contrast, saturation and hue with probability 0.8, then grayscale with probability 0.2."""
    x = clip_colors(images * sample_uniform(images, 0.5, 1.5), hue_jitter)
    x = clip_colors(to_grayscale(x).mean((2, 3), keepdim=True).lerp(x, sample_uniform(x, 0.5, 1.5)), hue_jitter)
    if not hue_jitter:  # the classes may differ only in color
        return apply_with_probability(0.8, x, images)

    x = to_grayscale(x).lerp(x, sample_uniform(x, 0.5, 1.5)).clamp(0, 1)
    hue = sample_uniform(x, -math.pi / 2, math.pi / 2)  # a rotation about the gray axis
    x = x.mean(1, keepdim=True).lerp(x, hue.cos()) + (x.roll(1, 1) - x.roll(2, 1)) * hue.sin() / math.sqrt(3)

    x = apply_with_probability(0.8, x.clamp(0, 1), images)
    return apply_with_probability(0.2, to_grayscale(x), x)


def gaussian_blur(images: Tensor) -> Tensor:
    """σ is random, and at most 2 pixels for a side of 320."""
    side = images.shape[3]
    radius = math.ceil(side / 80)
    sigma = sample_uniform(images, 0.1, 2) * side / 320
    offsets = torch.arange(-radius, radius + 1, device=images.device)
    kernel = (-0.5 * (offsets / sigma) ** 2).softmax(3).split(1, dim=3)

    # A separable convolution, as a weighted sum of shifted copies.
    x = F.pad(images, [radius] * 4, mode="replicate")
    for dim in (2, 3):
        x = cast(Tensor, sum(weight * x.narrow(dim, i, images.shape[dim]) for i, weight in enumerate(kernel)))
    return x


def sample_box_mask(images: Tensor, min_area: float, max_area: float, max_log_stretch: float = 0.4) -> Tensor:
    """[B, H, W]: 1 inside a random box. Areas are fractions of the image; `max_log_stretch` 0 gives a square."""
    area = sample_uniform(images, min_area, max_area)
    stretch = sample_uniform(images, -max_log_stretch, max_log_stretch).exp()
    extent = torch.cat([area.sqrt() * stretch, area.sqrt() / stretch], dim=3)
    center = (2 * torch.rand_like(extent) - 1) * (1 - extent)
    grid = create_pixel_grid(images.shape[2], images.shape[3], images.device)
    return ((grid - center).abs() < extent).all(-1).float()


# A mix mask m [B, H, W] is 1 where an image keeps its own pixel, and 0 where it takes that of the previous image in
# the batch. It is made from the images, their predicted classes and the class count.
MixMaskFunction = Callable[[Tensor, Tensor, int], Tensor]


def create_cutmix_mask(images: Tensor, predictions: Tensor, class_count: int) -> Tensor:
    """CutMix (Yun et al., 2019): a box comes from the other image."""
    return 1 - sample_box_mask(images, min_area=0.02, max_area=0.4)


def create_classmix_mask(images: Tensor, predictions: Tensor, class_count: int) -> Tensor:
    """ClassMix (Olsson et al., 2021): half of an image's predicted classes are pasted onto the other image."""
    pixels = predictions.flatten(1)
    present = images.new_zeros(len(images), class_count).scatter_(1, pixels, 1)
    rank = (torch.rand_like(present) - present).argsort(1).argsort(1)  # the present classes come first, shuffled
    selected = rank < present.sum(1, keepdim=True) / 2
    return selected.gather(1, pixels).view_as(predictions).float()


def create_objectmix_mask(images: Tensor, predictions: Tensor, class_count: int) -> Tensor:
    """ClassMix without the batch's most frequent class. Pasted background would leave object-shaped holes."""
    pixels = predictions.flatten(1)
    areas = images.new_zeros(len(images), class_count).scatter_add_(1, pixels, torch.ones_like(pixels).float())
    return create_classmix_mask(images, predictions, class_count) * (predictions != areas.sum(0).argmax())


def create_mixup_mask(images: Tensor, predictions: Tensor, class_count: int) -> Tensor:
    """MixUp (Zhang et al., 2018): one weight for the whole image, from 0.5 to 1 and mostly near 1."""
    return (1 - sample_uniform(images)[:, 0] ** 3 / 2).repeat(1, *images.shape[2:])


def select_mixes(names: str, mixes: dict[str, MixMaskFunction], config: BaseSettings) -> list[MixMaskFunction]:
    """The entries of `mixes` that the comma-separated `names` lists."""
    allowed = [name for name in mixes if config.segmentation or name not in ("classmix", "objectmix")]
    selected = names.replace(" ", "").split(",")
    if not set(selected) <= set(allowed):
        raise UsageError(f"--mixes for {config.task} takes {', '.join(allowed)}, not {names}.")
    return [mixes[name] for name in selected]


def apply_mix_probability(mix_mask: Tensor, probability: float) -> Tensor:
    """Each image is mixed with that probability, and otherwise keeps all its pixels."""
    if probability == 1:
        return mix_mask
    return mix_mask.where(sample_uniform(mix_mask)[:, 0] < probability, 1)


def roll_batch(values: Tensor) -> Tensor:
    """For each image, the values of the previous image in the batch."""
    return values.roll(1, dims=0)


def blend(own: Tensor, other: Tensor, mix_mask: Tensor) -> Tensor:
    """m·own + (1 − m)·other for images, per-pixel values, or per-image values, for which m is the mask's mean."""
    weight = mix_mask.float()
    if own.dim() <= 2:
        weight = weight.mean((1, 2))
    if own.dim() > weight.dim():  # add a channel dimension
        weight = weight[:, None]
    return other.lerp(own, weight)


def mix_batch(values: Tensor, mix_mask: Tensor | None) -> Tensor:
    """Mix each image's values with the previous image's. Class indices cannot be blended, so they are selected."""
    if mix_mask is None:
        return values
    if values.is_floating_point():
        return blend(values, roll_batch(values), mix_mask)
    return values.where(mix_mask >= 0.5, roll_batch(values))


def apply_cutmix(view: View, data: Data) -> tuple[View, Tensor | None]:
    """The view with CutMix on its images, labels and padding, and the mask that `mix_batch` needs for the targets.

    This is the strong perturbation that consistency needs in segmentation (French et al., 2020). For classification,
    or with `config.cutmix` 0, the view is unchanged and the mask is None.
    """
    if not data.config.cutmix or not data.config.segmentation:
        return view, None
    mix_mask = apply_mix_probability(create_cutmix_mask(view.images, view.labels, data.class_count), data.config.cutmix)
    if not data.config.mix_labeled:  # only pairs of unlabeled crops
        is_unlabeled = (view.labels == IGNORE).all((1, 2), keepdim=True)
        mix_mask = mix_mask.where(is_unlabeled & roll_batch(is_unlabeled), 1)
    images, labels, valid = (mix_batch(values, mix_mask) for values in (view.images, view.labels, view.valid))
    return view._replace(images=images, labels=labels, valid=valid), mix_mask


# An ensemble buffer has a row per image, which persists across epochs. For segmentation a row is a low-resolution map
# of the whole image, of which each crop reads and writes a part.


def create_ensemble_buffer(data: Data, channel_count: int) -> Tensor:
    """Zeros: [images, channels], or [images, channels, side, side]. The side is the crop's, within 96 and 512 MiB."""
    shape: tuple[int, ...] = (data.image_count, channel_count)
    if data.config.segmentation:
        max_side = math.isqrt(2**28 // (data.image_count * (channel_count + 1)))
        side = max(1, min(data.config.crop, 96, max_side))
        shape += (side, side)
    return torch.zeros(shape, dtype=torch.float16, device=data.device)


def write_rows(buffer: Tensor, indices: Tensor, rows: Tensor) -> None:
    """buffer[indices] = rows. A repeated index gets its first row; plain indexing would be nondeterministic."""
    buffer[indices] = rows[(indices[:, None] == indices).int().argmax(1)].to(buffer.dtype)


def warp_image_to_view(maps: Tensor, view: View) -> Tensor:
    """Apply the view's crop to maps of whole images. [B, C] has no geometry and is returned unchanged."""
    if maps.dim() == 2:
        return maps
    return sample_grid(maps, create_crop_grid(view.center, view.extent, view.angle, view.images.shape[2]))


def warp_view_to_image(maps: Tensor, view: View, side: int, mix_mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The inverse: [B, C, side, side] maps of whole images, and where the crop showed that image's own pixels."""
    if maps.dim() == 2:
        return maps, view.valid[:, None] > 0
    grid = (create_pixel_grid(side, side, maps.device) - view.center[:, None, None]) / view.extent[:, None, None]
    grid = rotate_grid(grid, -view.angle)
    covered = (grid.abs() < 1).all(-1)[:, None]
    if mix_mask is not None:
        covered = covered & (sample_grid(mix_mask[:, None], grid) > 0.99)
    return sample_grid(maps, grid), covered


class Normalize(nn.Module):
    """The per-channel mean and standard deviation that the backbone expects or, with --zca, ZCA whitening."""

    mean: Tensor
    scale: Tensor

    def __init__(self, config: BaseSettings) -> None:
        super().__init__()
        self.zca = config.zca
        if self.zca:
            self.register_buffer("mean", torch.zeros(3 * config.crop**2))
            self.register_buffer("scale", torch.eye(3 * config.crop**2))
        else:
            mean, std = torch.tensor(get_mean_std(config))[..., None, None]
            self.register_buffer("mean", mean.clone())
            self.register_buffer("scale", 1 / std)

    def fit_zca(self, images: Tensor) -> None:
        rows = images.flatten(1)
        eigenvalues, eigenvectors = torch.linalg.eigh(rows.T.cov().cpu().double())
        self.mean.copy_(rows.mean(0))
        self.scale.copy_(eigenvectors * (eigenvalues.clamp(min=0) + 1e-5).rsqrt() @ eigenvectors.T)

    def forward(self, images: Tensor) -> Tensor:
        if self.zca:
            return ((images.flatten(1) - self.mean) @ self.scale).view(images.shape)
        return (images - self.mean) * self.scale


# ===================================================== Networks =====================================================
# A network is a backbone, a head and a last layer. A backbone maps images to a list of feature maps, finest first,
# with `widths` channels. `branch_scales` [B, blocks] multiplies each image's residual branch in each block.


def create_conv_block(
    in_channels: int, out_channels: int, kernel_size: int, stride: int = 1, momentum: float = 0.1
) -> nn.Sequential:
    convolution = nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels, momentum=momentum), nn.ReLU(inplace=True))


def resize_maps(maps: Tensor, size: Sequence[int], mode: str = "bilinear") -> Tensor:
    with torch.autocast(maps.device.type, enabled=False):  # autocast would interpolate in fp32
        return F.interpolate(maps, tuple(size), mode=mode)


def scale_branch(branch: Tensor, branch_scales: Tensor | None, block_index: int) -> Tensor:
    if branch_scales is None:
        return branch
    return branch * branch_scales[:, block_index, None, None, None].to(branch.dtype)


class WeightNormConv2d(nn.Module):
    """A convolution with weight normalization and mean-only batch normalization (Salimans & Kingma, 2016)."""

    mean: Tensor

    def __init__(self, in_channels: int, out_channels: int, kernel_size: int, padding: int = 0) -> None:
        super().__init__()
        self.padding = padding
        self.direction = nn.Parameter(0.05 * torch.randn(out_channels, in_channels, kernel_size, kernel_size))
        self.gain = nn.Parameter(torch.ones(out_channels))
        self.bias = nn.Parameter(torch.zeros(out_channels))
        self.register_buffer("mean", torch.zeros(out_channels))

    def convolve(self, x: Tensor) -> Tensor:
        scale = self.gain * self.direction.square().sum((1, 2, 3)).rsqrt()
        return F.conv2d(x, self.direction * scale[:, None, None, None], padding=self.padding)

    def initialize_from_batch(self, x: Tensor) -> None:
        """Data-dependent initialization: the output for this batch gets zero mean and unit variance."""
        self.gain.div_(self.convolve(x).std((0, 2, 3)) + 1e-8)
        self.mean.copy_(self.convolve(x).mean((0, 2, 3)))

    def forward(self, x: Tensor) -> Tensor:
        x = self.convolve(x)
        mean = self.mean
        if self.training:
            mean = x.mean((0, 2, 3), dtype=torch.float32)
            self.mean.lerp_(mean.detach(), 0.01)
        return x + (self.bias - mean).to(x.dtype)[:, None, None]


class ConvNet13(nn.Sequential):
    """Laine & Aila's backbone for CIFAR-10."""

    def __init__(self, dropout: float) -> None:
        super().__init__()
        self.widths = [128]
        self.blocks: list[nn.Module] = []  # it has no residual blocks
        for stage_channels, width in ((3, 128), (128, 256)):
            for in_channels in (stage_channels, width, width):
                self.extend([WeightNormConv2d(in_channels, width, 3, padding=1), nn.LeakyReLU(0.1)])
            self.extend([nn.MaxPool2d(2), nn.Dropout(dropout)])
        for in_channels, width, kernel_size in ((256, 512, 3), (512, 256, 1), (256, 128, 1)):
            self.extend([WeightNormConv2d(in_channels, width, kernel_size), nn.LeakyReLU(0.1)])

    def forward(self, x: Tensor, branch_scales: Tensor | None = None) -> list[Tensor]:
        return [super().forward(x)]


def create_resnet8(wide: bool) -> nn.ModuleDict:
    """A ResNet of three blocks, for the CPU. The wide one has twice the channels, at half the resolution."""
    from torchvision.models.resnet import BasicBlock

    width = 32 if wide else 16
    conv1, bn1, _ = create_conv_block(3, width, 5 if wide else 3, stride=2)
    net = nn.ModuleDict({"conv1": conv1, "bn1": bn1, "maxpool": nn.MaxPool2d(2) if wide else nn.Identity()})
    net["layer1"] = nn.Sequential(BasicBlock(width, width))
    for name in ("layer2", "layer3"):
        downsample = create_conv_block(width, 2 * width, 1, stride=2)[:2]
        net[name] = nn.Sequential(BasicBlock(width, 2 * width, 2, downsample))
        width *= 2
    return net


def replace_stride_with_dilation(stage: nn.Module) -> None:
    """In a ResNet's last stage, this takes the output stride from 32 to 16."""
    for conv in stage.modules():
        if isinstance(conv, nn.Conv2d):
            if conv.kernel_size == (3, 3) and conv.stride == (1, 1):
                conv.dilation = conv.padding = (2, 2)
            conv.stride = (1, 1)


class ResNet(nn.Module):
    """One of torchvision's ResNets, or resnet8, with stochastic depth."""

    net: Any

    def __init__(self, config: BaseSettings) -> None:
        super().__init__()
        if config.backbone in ("resnet8", "resnet8w"):
            self.net = create_resnet8(wide=config.backbone == "resnet8w")
            self.widths = [self.net.conv1.out_channels, 4 * self.net.conv1.out_channels]
        else:
            self.net = create_torchvision_resnet(config.backbone)
            self.widths = [self.net.fc.in_features // 8, self.net.fc.in_features]
            del self.net.fc
            if config.segmentation:
                replace_stride_with_dilation(self.net.layer4)
            elif config.stem == "small":  # the ImageNet stem would downsample 32 pixels to 8
                self.net.conv1 = nn.Conv2d(3, 64, 3, padding=1, bias=False)
                self.net.maxpool = nn.Identity()

        stages = [stage for name, stage in self.net.named_children() if name.startswith("layer")]
        self.blocks = [block for stage in stages for block in stage]

    def forward(self, x: Tensor, branch_scales: Tensor | None = None) -> list[Tensor]:
        x = self.net.maxpool(self.net.bn1(self.net.conv1(x)).relu_())
        features = []
        for index, block in enumerate(self.blocks):
            branch = block.bn2(block.conv2(block.bn1(block.conv1(x)).relu_()))
            if hasattr(block, "conv3"):
                branch = block.bn3(block.conv3(branch.relu_()))
            branch = scale_branch(branch, branch_scales, index)

            shortcut = x if block.downsample is None else block.downsample(x)
            x = (branch + shortcut).relu_()
            if index + 1 in (len(self.net.layer1), len(self.blocks)):
                features.append(x)
        return features


class DeepLabV3PlusHead(nn.Module):
    """Atrous spatial pyramid pooling on the coarse features, refined with the fine ones (Chen et al., 2018)."""

    def __init__(self, fine_channels: int, coarse_channels: int, dropout: float) -> None:
        from torchvision.models.segmentation.deeplabv3 import ASPP

        super().__init__()
        width = min(max(coarse_channels // 4, 32), 256)  # 256 from ResNet-50 up
        detail_channels = min(fine_channels, 48)
        self.out_channels = width

        self.aspp = ASPP(coarse_channels, atrous_rates=[6, 12, 18], out_channels=width)
        self.aspp.project[-1].p = dropout
        accelerate_atrous_convolutions(self.aspp)
        self.detail = create_conv_block(fine_channels, detail_channels, 1)
        self.fuse = nn.Sequential(
            create_conv_block(width + detail_channels, width, 3),
            create_conv_block(width, width, 3),
        )

    def forward(self, fine: Tensor, coarse: Tensor) -> Tensor:
        return self.fuse(torch.cat([self.detail(fine), resize_maps(self.aspp(coarse), fine.shape[2:])], dim=1))


class UNetEncoder(nn.Module):
    """The contracting path of a small U-Net (Ronneberger et al., 2015). A level is a downsampling and a block."""

    def __init__(self, stem_stride: int) -> None:
        super().__init__()
        self.widths = [16, 32, 48, 64]
        self.downsample = nn.ModuleList([create_conv_block(3, self.widths[0], 3, stem_stride)])
        self.downsample.extend(create_conv_block(fine, coarse, 3, stride=2) for fine, coarse in pairwise(self.widths))
        self.blocks = nn.ModuleList(create_conv_block(width, width, 3) for width in self.widths)

    def forward(self, x: Tensor, branch_scales: Tensor | None = None) -> list[Tensor]:
        features = []
        for index, block in enumerate(self.blocks):
            x = self.downsample[index](x)
            x = x + scale_branch(block(x), branch_scales, index)
            features.append(x)
        return features


class UNetDecoder(nn.Module):
    """The expanding path: upsample, concatenate the skip connection, convolve."""

    def __init__(self, widths: list[int], dropout: float) -> None:
        super().__init__()
        self.dropout = nn.Dropout(dropout)
        self.blocks = nn.ModuleList(
            create_conv_block(coarse + fine, fine, 3) for coarse, fine in pairwise(reversed(widths))
        )

    def forward(self, *features: Tensor) -> Tensor:
        x = self.dropout(features[-1])
        for block, skip in zip(self.blocks, reversed(features[:-1]), strict=True):
            x = block(torch.cat([skip, resize_maps(x, skip.shape[2:], mode="nearest")], dim=1))
        return x


def create_layers(config: BaseSettings, class_count: int, pretrained: bool) -> tuple[nn.Module, nn.Module, nn.Module]:
    """The backbone, the head and the last layer."""
    if config.backbone == "convnet13":
        return ConvNet13(config.dropout), nn.AdaptiveAvgPool2d(1), WeightNormConv2d(128, class_count, 1)
    if config.backbone == "unet":
        encoder = UNetEncoder(stem_stride=1 if config.stem == "small" else 2)
        return encoder, UNetDecoder(encoder.widths, config.dropout), nn.Conv2d(encoder.widths[0], class_count, 1)

    backbone = VisionTransformer(config.backbone, pretrained) if config.transformer else ResNet(config)
    width = backbone.widths[-1]
    if not config.segmentation:
        pooling = nn.Sequential(nn.Dropout(config.dropout), nn.AdaptiveAvgPool2d(1))
        return backbone, pooling, nn.Conv2d(width, class_count, 1)

    if config.transformer:  # its single feature map already has a global receptive field
        head = nn.Sequential(
            create_conv_block(width, 256, 1, momentum=0.02),  # a low momentum, because batches are small
            nn.Dropout(config.dropout),
            nn.Upsample(scale_factor=2, mode="bilinear"),
            create_conv_block(256, 128, 3, momentum=0.02),
        )
        return backbone, head, nn.Conv2d(128, class_count, 1)

    deeplab = DeepLabV3PlusHead(backbone.widths[0], width, config.dropout)
    return backbone, deeplab, nn.Conv2d(deeplab.out_channels, class_count, 1)


class Network(nn.Module):
    """Returns fp32 logits: [B, C], or [B, C, H, W] at the input's size."""

    backbone: Any

    def __init__(
        self, config: BaseSettings, class_count: int, custom: NetworkFactory | None = None, pretrained: bool = False
    ) -> None:
        super().__init__()
        self.segmentation = config.segmentation
        self.autocast_dtype = DTYPES[config.precision]
        if custom:
            self.backbone = CustomNetwork(custom, class_count, config.segmentation)
            self.head: nn.Module = nn.Identity()
            self.last: nn.Module = nn.Identity()
        else:
            self.backbone, self.head, self.last = create_layers(config, class_count, pretrained)
            self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

        self.block_count = len(self.backbone.blocks)
        freeze_blocks(self.backbone, config.frozen)
        self.to(config.device)

    def forward(self, images: Tensor, drop_rates: Tensor | None = None) -> Tensor:
        """`drop_rates` [B, block_count] is stochastic depth: each image's probability of skipping each block."""
        return self.decode(self.encode(images, drop_rates), images.shape[2:])

    def encode(self, images: Tensor, drop_rates: Tensor | None = None) -> list[Tensor]:
        """The backbone's feature maps [B, channels, h, w], finest first, in 16 bits where the device supports it."""
        branch_scales = None
        if drop_rates is not None:  # a block that is kept is scaled up, as in dropout
            branch_scales = (torch.rand_like(drop_rates) >= drop_rates) / (1 - drop_rates)
        with self.autocast(images.device):
            return self.backbone(images.contiguous(memory_format=torch.channels_last), branch_scales)

    def decode(self, features: list[Tensor], image_size: Sequence[int]) -> Tensor:
        """The logits for those feature maps. `image_size` is the input's height and width."""
        with self.autocast(features[0].device):
            if not self.segmentation:
                return self.last(self.head(features[-1])).float().flatten(1)
            logits = self.last(self.head(*features)).float()
        return resize_maps(logits.contiguous(), image_size)

    def autocast(self, device: torch.device) -> torch.autocast:
        return torch.autocast(device.type, self.autocast_dtype, enabled=self.autocast_dtype != torch.float32)


def forward_batch(network: nn.Module, inputs: Tensor, data: Data) -> Tensor:
    """network(inputs). For segmentation, the labeled and the unlabeled images get a forward pass each.

    If batch norm pools a few labeled images with unlabeled ones, the supervised loss has a gradient through the
    unlabeled images' activations, and training can corrupt their predictions.
    """
    if not data.config.segmentation or not data.labeled_batch_size:
        return network(inputs)
    return torch.cat([network(part) for part in inputs.split([data.labeled_batch_size, data.config.batch_size])])


@torch.no_grad()
def predict_clean_targets(network: nn.Module, images: Tensor, data: Data) -> Tensor:
    """Probabilities without input noise or gradients. Noisy targets let the background erode small objects."""
    return forward_batch(network, data.normalize(images), data).softmax(1)


@torch.no_grad()
def build_network(config: BaseSettings, data: Data, custom: NetworkFactory | None = None) -> Network:
    """The student, with its initial weights. `custom` is a module class of yours, which replaces `config.backbone`."""
    torch.manual_seed(config.seed)  # for the initialization, and all augmentation after it
    pretrained = config.weights == "imagenet" and not is_resuming(config)
    network = Network(config, data.class_count, custom, pretrained)

    if isinstance(network.backbone, ConvNet13):
        x = data.normalize(to_float_images(data.store.get_first(min(100, len(data.labeled))).images))
        for layer in (*network.backbone, network.head, network.last):
            if isinstance(layer, WeightNormConv2d):
                layer.initialize_from_batch(x)
            x = layer(x)

    if not is_resuming(config):
        load_initial_weights(network, data.normalize, data.classes, config)
    return network


# ===================================================== Training =====================================================


def get_parameter_groups(network: nn.Module, config: BaseSettings) -> list[dict[str, Any]]:
    """For the optimizer: the backbone, and the layers after it, whose learning rate is `config.head_lr` times its."""
    trainable = {name: parameter for name, parameter in network.named_parameters() if parameter.requires_grad}
    backbone = [parameter for name, parameter in trainable.items() if name.startswith("backbone.")]
    head = [parameter for name, parameter in trainable.items() if not name.startswith("backbone.")]
    return [{"params": backbone, "lr_factor": 1}, {"params": head, "lr_factor": config.head_lr}]


def step_optimizer(optimizer: Optimizer, loss: Tensor, lr: Tensor | float, scaler: torch.amp.GradScaler) -> None:
    """One gradient step at that learning rate. The scaler does nothing unless the network runs in fp16."""
    for group in optimizer.param_groups:
        group["lr"] = (lr if group.get("fused") else float(lr)) * group.get("lr_factor", 1)
    scaler.scale(loss).backward()  # loss.backward()
    scaler.step(optimizer)  # optimizer.step()
    scaler.update()
    optimizer.zero_grad()


def get_polynomial_lr(config: BaseSettings, progress: float) -> float:
    """Polynomial decay with power 0.9, after a linear warm-up over the first 1% of the steps."""
    warmup = min(1, 0.1 + 90 * progress)
    return config.lr * (warmup * (1 - progress) ** 0.9)


def get_parameters_and_statistics(network: nn.Module) -> list[Tensor]:
    """The parameters, and batch norm's running means and variances."""
    return [*network.parameters(), *(buffer for buffer in network.buffers() if buffer.is_floating_point())]


@contextmanager
def freeze_statistics(network: nn.Module, enabled: bool = True) -> Iterator[None]:
    """Batch norm still normalizes by the batch, but leaves its running statistics, which evaluation uses, unchanged.

    Statistics of color-jittered images can be so unlike those of clean ones that evaluation misses a whole class.
    """
    layers = [layer for layer in network.modules() if enabled and getattr(layer, "track_running_stats", False)]
    for layer in layers:
        layer.track_running_stats = False  # type: ignore[assignment]
    yield
    for layer in layers:
        layer.track_running_stats = True  # type: ignore[assignment]


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """The mean of `values` weighted by `mask`, or 0. Multiplying, unlike indexing, keeps every shape static."""
    return (values * mask).sum() / mask.sum().clamp(min=1)


def masked_cross_entropy(logits: Tensor, labels: Tensor, mask: Tensor) -> Tensor:
    """Averaged over the pixels or images in `mask`. Those labeled IGNORE (-100, as PyTorch expects) contribute 0."""
    return masked_mean(F.cross_entropy(logits, labels, reduction="none"), mask)


def compute_dice_term(logits: Tensor, labels: Tensor, config: BaseSettings) -> Tensor | float:
    """`config.dice_weight` times the soft Dice loss (Milletari et al., 2016), in which small classes count equally.

    Use it on true labels only. On pseudo-labels it makes the rare classes grow until they cover the image.
    """
    if not config.dice_weight or not config.segmentation:
        return 0.0
    class_indices = torch.arange(logits.shape[1], device=logits.device)[:, None, None]
    targets = (labels[:, None] == class_indices).float()
    probabilities = logits.softmax(1) * (labels[:, None] != IGNORE)
    intersection = (probabilities * targets).sum((0, 2, 3))
    total = (probabilities.square() + targets).sum((0, 2, 3))
    return config.dice_weight * (1 - (2 * intersection + 1) / (total + 1)).mean()


def train_supervised(
    network: Network,
    data: Data,
    optimizer_class: Callable[..., Optimizer] = torch.optim.AdamW,
    apply_schedule: Callable[[Any, float, Optimizer], float] | None = None,
) -> Result:
    """The baseline of every script: ordinary training on the labeled images alone.

    `apply_schedule(config, progress, optimizer)` returns the learning rate. The default is polynomial decay.
    """
    config = data.config
    optimizer = optimizer_class(get_parameter_groups(network, config), weight_decay=config.weight_decay, fused=True)
    run = Run(data, optimizer, student=network)

    @run.compiled
    def compute_loss(batch: Batch) -> Tensor:
        view, _ = apply_cutmix(create_weak_view(batch, data), data)
        inputs = create_noisy_input(view.images, data)
        run.record_views(view, view.labels, inputs)
        logits = network(inputs)
        cross_entropy = masked_cross_entropy(logits, view.labels, view.labels != IGNORE)
        return cross_entropy + compute_dice_term(logits, view.labels, config)

    @run.graphed
    def train_step(batch: Batch, lr: Tensor) -> dict[str, Tensor]:
        loss = compute_loss(batch)
        step_optimizer(optimizer, loss, lr, run.scaler)
        return {"supervised": loss}

    for epoch in run.iterate_epochs():
        for batch in data.iterate_batches(epoch):
            if apply_schedule:
                lr = apply_schedule(config, run.progress, optimizer)
            else:
                lr = get_polynomial_lr(config, run.progress)
            run.log_step(train_step(batch, lr=lr))
        run.end_epoch(student=network)
    return run.result


# ==================================================== Evaluation ====================================================


@torch.no_grad()
def predict_logits(network: nn.Module, normalize: nn.Module, batch: Batch) -> Tensor:
    """Logits for whole images, in evaluation mode and without augmentation."""
    with evaluation_mode(network):
        return network(normalize(to_float_images(batch.images)))


class Metrics:
    """From one confusion matrix over all validation images. A mask is scored at its original size."""

    def __init__(self, class_count: int, config: BaseSettings) -> None:
        self.segmentation = config.segmentation
        self.confusion = ConfusionMatrix(class_count, config)

    def update(self, prediction: Prediction, labels: Tensor) -> None:
        self.confusion.update(prediction, labels)

    def compute_class_scores(self) -> dict[str, Tensor]:
        """In percent for each class; NaN where the denominator is 0. Dice is also called F1."""
        counts = self.confusion.get_counts()
        true_positives = counts.diag()
        true_counts = counts.sum(1)
        predicted_counts = counts.sum(0)
        return {
            "IoU": 100 * (true_positives / (true_counts + predicted_counts - true_positives)),
            "Dice": 200 * true_positives / (true_counts + predicted_counts),
            "precision": 100 * true_positives / predicted_counts,
            "recall": 100 * true_positives / true_counts,
        }

    def compute_per_class(self) -> Tensor:
        """IoU, or for classification the error rate."""
        scores = self.compute_class_scores()
        return scores["IoU"] if self.segmentation else 100 - scores["recall"]

    def compute_summary(self) -> dict[str, float]:
        """In percent: mIoU or error rate, the fraction of predictions that are confident, and their accuracy."""
        counts = self.confusion.get_counts()
        confident_counts = self.confusion.get_counts(confident_only=True)
        if self.segmentation:
            summary = {"miou": self.compute_per_class().nanmean()}
        else:
            summary = {"error": 100 - 100 * counts.trace() / counts.sum()}

        summary["confident"] = 100 * confident_counts.sum() / counts.sum()
        summary["confident_right"] = 100 * confident_counts.trace() / confident_counts.sum()
        return {name: value.item() for name, value in summary.items()}
