"""Temporal Ensembling (Laine & Aila, ICLR 2017, arXiv 1610.02242).

The target for an unlabeled image is an exponential moving average (EMA) of the network's earlier predictions for it.
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

import common
from common import BASELINES, Batch, View, flag, masked_mean


@dataclass
class Config(common.Settings):
    # The paper's CIFAR-10 experiment. Every field is a flag; RECIPES, below, has the values for other data.
    dataset: str = "cifar10"
    labeled: int | None = 4000
    backbone: str = "convnet13"
    weights: str = "none"
    crop: int = 32
    zca: bool = True  # ZCA whitening
    mirror: bool | None = True  # horizontal flips, which all forward passes of a step share
    shift: int = 2  # each forward pass samples its own noise: a translation by up to this many pixels,
    noise: float = 0.15  # Gaussian noise with this standard deviation,
    dropout: float = 0.5  # and dropout
    epochs: int = 300
    batch_size: int = 100
    labeled_ratio: float = 0.0  # a batch is sampled from all images, so about 8 in it are labeled
    lr: float = 0.003  # Adam's peak learning rate
    ramp_up: float = flag(80 / 300, "fraction of all steps over which the learning rate and w(t) rise", maximum=1)
    ramp_down: float = flag(50 / 300, "fraction of all steps over which the learning rate and beta1 fall", maximum=1)
    weight: float = flag(30.0, "w_max, the consistency weight before scaling by the labeled fraction of a batch")
    weight_ramp_up: float | None = flag(None, "not in the paper: w(t)'s own ramp-up; None is --ramp-up", maximum=1)
    sum_classes: bool = flag(False, "not in the paper: w_max applies to the sum over the classes, not their mean")
    clean_targets: bool = flag(False, "not in the paper: targets come from a pass without input noise or gradients")
    alpha: float = flag(0.6, "EMA decay of an image's ensemble prediction, per update of that image", maximum=0.99)


def get_rampup_weight(progress: float, length: float) -> float:
    """exp(−5(1 − T)²), as T goes from 0 to 1 over the first `length` of the run."""
    return math.exp(-5 * (1 - progress / length) ** 2) if progress < length else 1.0


def get_rampdown_weight(progress: float, length: float) -> float:
    """exp(−12.5T²), as T goes from 0 to 1 over the last `length` of the run."""
    return math.exp(-12.5 * (1 - (1 - progress) / length) ** 2) if 1 - progress < length else 1.0


def apply_schedule(config: Config, progress: float, optimizer: torch.optim.Optimizer) -> float:
    """Ramp Adam's β₁ down from 0.9 to 0.5, and return the learning rate, which ramps up and down."""
    rampdown = get_rampdown_weight(progress, config.ramp_down)
    for group in optimizer.param_groups:
        group["betas"] = round(0.5 + 0.4 * rampdown, 2), 0.999  # rounded, because each value is a new CUDA graph
    return config.lr * get_rampup_weight(progress, config.ramp_up) * rampdown


def get_consistency_weight(config: Config, progress: float, data: common.Data) -> float:
    """w(t) = w_max · (labeled fraction) · ramp-up"""
    class_factor = data.class_count if config.sum_classes else 1
    length = config.ramp_up if config.weight_ramp_up is None else config.weight_ramp_up
    return config.weight * data.labeled_fraction * class_factor * get_rampup_weight(progress, length)


def compute_supervised_loss(logits: Tensor, labels: Tensor, valid: Tensor) -> Tensor:
    """Cross-entropy summed over the labeled images, but divided by the size of the whole batch."""
    return masked_mean(F.cross_entropy(logits, labels, reduction="none"), valid)


def compute_consistency_loss(predictions: Tensor, targets: Tensor, valid: Tensor) -> Tensor:
    """The mean squared error between two softmax outputs, over images and classes."""
    return masked_mean((predictions - targets).square().mean(1), valid)


def accumulate_predictions(ensemble: Tensor, predictions: Tensor, alpha: float) -> Tensor:
    """Z ← αZ + (1 − α)z"""
    return alpha * ensemble + (1 - alpha) * predictions


def correct_startup_bias(ensemble: Tensor, update_counts: Tensor, alpha: float) -> Tensor:
    """z̃ = Z / (1 − αᵗ), since Z starts at 0. t is the update count of that image, or of that cell of its map."""
    return ensemble / (1 - alpha ** update_counts.clamp(min=1))


def get_ensemble_targets(ensemble: Tensor, update_counts: Tensor, view: View, alpha: float) -> tuple[Tensor, Tensor]:
    """The targets for the view, and a mask of where there is one: before its first update, Z sums to 0, not 1."""
    targets = common.warp_image_to_view(correct_startup_bias(ensemble.float(), update_counts.float(), alpha), view)
    total = targets.sum(1)
    return targets / total[:, None].clamp(min=0.5), view.valid * (total > 0.5)


def train(config: Config) -> common.Result:
    data = common.load_data(config)
    student = common.build_network(config, data)
    if config.supervised:  # the paper's experiment keeps the paper's schedule
        is_paper_recipe = config.dataset == "cifar10" and not config.small and not config.transformer
        return common.train_supervised(student, data, apply_schedule=apply_schedule if is_paper_recipe else None)

    parameters = common.get_parameter_groups(student, config)
    optimizer = torch.optim.AdamW(parameters, weight_decay=config.weight_decay, fused=True)  # Adam, at a decay of 0
    ensemble = common.create_ensemble_buffer(data, data.class_count)  # Z: [images, C], or [images, C, side, side]
    update_counts = torch.zeros_like(ensemble[:, :1])  # t
    run = common.Run(data, optimizer, student=student, ensemble=ensemble, counts=update_counts)

    @run.compiled  # only for speed, like run.graphed
    def compute_losses(batch: Batch) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        view = common.create_weak_view(batch, data)
        student_view, mix_mask = common.apply_cutmix(view, data)  # segmentation only; the paper has no CutMix
        inputs = common.create_noisy_input(student_view.images, data)
        logits = common.forward_batch(student, inputs, data)
        supervised = compute_supervised_loss(logits, student_view.labels, student_view.valid)
        supervised = supervised + common.compute_dice_term(logits, student_view.labels, config)  # 0 in the paper

        predictions = logits.softmax(1)
        indices = batch.indices
        targets, has_target = get_ensemble_targets(ensemble[indices], update_counts[indices], view, config.alpha)
        targets = common.mix_batch(targets, mix_mask)
        has_target = common.mix_batch(has_target, mix_mask)
        run.record_views(view._replace(valid=has_target), targets, inputs)  # for step.png
        consistency = compute_consistency_loss(predictions, targets, has_target)

        # z, in the coordinates of the whole image, and the part of the image that it covers.
        if config.clean_targets:  # not in the paper
            predictions = common.predict_clean_targets(student, view.images, data)
            mix_mask = None
        latest, covered = common.warp_view_to_image(predictions.detach(), view, ensemble.shape[-1], mix_mask)
        return supervised, consistency, latest, covered

    def update_ensemble(indices: Tensor, latest: Tensor, covered: Tensor) -> None:
        """After each step. With one pass over the images per epoch, that equals the paper's update per epoch."""
        previous = ensemble[indices].float()
        updated = accumulate_predictions(previous, latest, config.alpha)
        common.write_rows(ensemble, indices, updated.where(covered, previous))
        common.write_rows(update_counts, indices, update_counts[indices] + covered)

    @run.graphed  # the floats that the loop passes arrive as tensors
    def train_step(batch: Batch, lr: Tensor, weight: Tensor) -> dict[str, Tensor]:
        supervised, consistency, latest, covered = compute_losses(batch)
        loss = supervised + weight * consistency  # L = L_sup + w(t)·L_cons
        common.step_optimizer(optimizer, loss, lr, run.scaler)
        update_ensemble(batch.indices, latest, covered)
        return {"supervised": supervised, "consistency": consistency}

    for epoch in run.iterate_epochs():
        for batch in data.iterate_batches(epoch):
            lr = apply_schedule(config, run.progress, optimizer)
            weight = get_consistency_weight(config, run.progress, data)
            run.log_step(train_step(batch, lr=lr, weight=weight))
        run.end_epoch(student=student)
    return run.result


# Our settings for other data; none is from the paper. A run applies one recipe to Config, and then its flags.
# Augmentation and regularization that neither sets are off. --supervised takes its recipe from BASELINES instead
# (plumbing/baselines.py): the network, the image size, the length and the learning rate.
SEGMENTATION = dict(weight=1.0, sum_classes=True, clean_targets=True, ramp_up=0.1, ramp_down=0.5, cutmix=0.5)
SHORT_SEGMENTATION = SEGMENTATION | dict(weight=0.5, weight_ramp_up=1.0, dice_weight=0.5, mix_labeled=False)
CLASSIFICATION = dict(weight=10.0, ramp_up=0.1, ramp_down=0.5, jitter=True, shift=2, noise=0.15, dropout=0.1)
RECIPES: common.Recipes = {
    "mnist": dict(
        labeled=100, crop=28, backbone="resnet8w", zca=False,
        mirror=False, shift=0, warp=0.35, cutout=0.15, noise=0.15, dropout=0.2,
        epochs=40, steps_per_epoch=150, batch_size=48, labeled_ratio=1 / 6, eval_every=7,
        lr=0.01, ramp_up=0.3, ramp_down=0.5, weight=150.0, pool=1000,
    ),
    "shapes-cls": dict(
        labeled=12, crop=32, backbone="resnet8", zca=False,
        mirror=True, shift=2, jitter=True, noise=0.15, dropout=0.5,
        epochs=20, steps_per_epoch=120, batch_size=32, labeled_ratio=0.5,
        lr=0.005, weight=5.0,
    ),
    "shapes-seg": dict(
        labeled=16, crop=48, backbone="unet", zca=False,
        mirror=True, zoom=1.25, jitter=True, cutmix=1.0, noise=0.0, dropout=0.0,
        epochs=25, steps_per_epoch=100, batch_size=8, labeled_ratio=1.0,
        lr=0.03, weight_decay=0.01, dice_weight=1.0,
        weight=4.0, sum_classes=True, clean_targets=True, ramp_up=0.2, ramp_down=0.5, alpha=0.3, pool=100,
    ),
    "voc": BASELINES["voc"] | SEGMENTATION,
    "cityscapes": BASELINES["cityscapes"] | SEGMENTATION,
    "ade20k": BASELINES["ade20k"] | SEGMENTATION,
    # For a directory of your own.
    "segmentation": BASELINES["segmentation"] | SEGMENTATION,
    "classification": BASELINES["classification"] | CLASSIFICATION,
    # With --small: alone, with a ResNet as --backbone, or with --weights none.
    "small segmentation": BASELINES["small segmentation"] | SHORT_SEGMENTATION,
    "small classification": BASELINES["small classification"] | CLASSIFICATION,
    "small resnet segmentation": BASELINES["small resnet segmentation"] | SHORT_SEGMENTATION,
    "small resnet classification": BASELINES["small resnet classification"] | CLASSIFICATION,
    "scratch segmentation": BASELINES["scratch segmentation"] | dict(
        labeled_ratio=0.5, cutmix=1.0, weight=32.0, clean_targets=True, ramp_up=0.2, ramp_down=0.5, alpha=0.3,
    ),
    "scratch classification": BASELINES["scratch classification"] | CLASSIFICATION,
    # With a vit_* as --backbone.
    "transformer segmentation": BASELINES["transformer segmentation"] | SEGMENTATION,
    "transformer classification": BASELINES["transformer classification"] | CLASSIFICATION,
    "transformer cifar10": BASELINES["transformer cifar10"] | CLASSIFICATION,
}  # fmt: skip

if __name__ == "__main__":
    with common.handle_usage_errors():
        train(common.read_flags(Config, RECIPES))
