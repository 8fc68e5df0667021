"""Mean Teacher (Tarvainen & Valpola, NeurIPS 2017, arXiv 1703.01780).

The target for an unlabeled image comes from a teacher, whose weights are an exponential moving average (EMA) of the
student's.
"""

import copy
import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import common
from common import BASELINES, Batch, flag, masked_mean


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
    weight: float = flag(100.0, "w_max, the consistency weight before scaling by the labeled fraction of a batch")
    weight_ramp_up: float | None = flag(None, "not in the paper: w(t)'s own ramp-up; None is --ramp-up", maximum=1)
    sum_classes: bool = flag(False, "not in the paper: w_max applies to the sum over the classes, not their mean")
    clean_targets: bool = flag(False, "not in the paper: targets come from a pass without input noise or gradients")
    alpha: float | None = flag(None, "EMA decay of the teacher; None is 0.999, or less in a short run", maximum=1)
    alpha_early: float | None = flag(None, "EMA decay during the ramp-up; None is --alpha", maximum=1)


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


def predict_targets(teacher: nn.Module, images: Tensor, data: common.Data, is_clean: bool) -> Tensor:
    """f(x, θ′, η′): the teacher's prediction, under its own noise."""
    if is_clean:  # not in the paper
        return common.predict_clean_targets(teacher, images, data)
    with torch.no_grad():
        return common.forward_batch(teacher, common.create_noisy_input(images, data), data).softmax(1)


def get_ema_decay(config: Config, progress: float, total_steps: int) -> float:
    """α. The EMA averages about 1 / (1 − α) steps: by default 1,000, but at most a fiftieth of the run."""
    if config.alpha_early is not None and progress < config.ramp_up:
        return config.alpha_early
    if config.alpha is not None:
        return config.alpha
    return min(0.999, total_steps / (total_steps + 50))


def update_ema_teacher(teacher: nn.Module, student: nn.Module, ema_decay: Tensor) -> None:
    """θ′ ← αθ′ + (1 − α)θ. Parameters only: the teacher accumulates its own batch-norm statistics."""
    common.update_ema(teacher.parameters(), student.parameters(), ema_decay)


def train(config: Config) -> common.Result:
    data = common.load_data(config)
    student = common.build_network(config, data)
    if config.supervised:  # the paper's experiment keeps the paper's schedule
        is_paper_recipe = config.dataset == "cifar10" and not config.small and not config.transformer
        return common.train_supervised(student, data, apply_schedule=apply_schedule if is_paper_recipe else None)

    parameters = common.get_parameter_groups(student, config)
    optimizer = torch.optim.AdamW(parameters, weight_decay=config.weight_decay, fused=True)  # Adam, at a decay of 0
    teacher = copy.deepcopy(student)  # stays in training mode, with its own dropout
    run = common.Run(data, optimizer, report="teacher", student=student, teacher=teacher)

    @run.compiled  # only for speed, like run.graphed
    def compute_losses(batch: Batch) -> tuple[Tensor, Tensor]:
        view = common.create_weak_view(batch, data)
        student_view, mix_mask = common.apply_cutmix(view, data)  # segmentation only; the paper has no CutMix
        inputs = common.create_noisy_input(student_view.images, data)
        logits = common.forward_batch(student, inputs, data)
        supervised = compute_supervised_loss(logits, student_view.labels, student_view.valid)
        supervised = supervised + common.compute_dice_term(logits, student_view.labels, config)  # 0 in the paper

        targets = common.mix_batch(predict_targets(teacher, view.images, data, config.clean_targets), mix_mask)
        run.record_views(view, targets, inputs)  # for step.png
        return supervised, compute_consistency_loss(logits.softmax(1), targets, student_view.valid)

    @run.graphed  # the floats that the loop passes arrive as tensors
    def train_step(batch: Batch, lr: Tensor, weight: Tensor, ema_decay: Tensor) -> dict[str, Tensor]:
        supervised, consistency = compute_losses(batch)
        loss = supervised + weight * consistency  # L = L_sup + w(t)·L_cons
        common.step_optimizer(optimizer, loss, lr, run.scaler)
        update_ema_teacher(teacher, student, ema_decay)
        return {"supervised": supervised, "consistency": consistency}

    for epoch in run.iterate_epochs():
        for batch in data.iterate_batches(epoch):
            lr = apply_schedule(config, run.progress, optimizer)
            weight = get_consistency_weight(config, run.progress, data)
            ema_decay = get_ema_decay(config, run.progress, run.total_steps)
            run.log_step(train_step(batch, lr=lr, weight=weight, ema_decay=ema_decay))
        run.end_epoch(student=student, teacher=teacher)
    return run.result


# Our settings for other data; none is from the paper. A run applies one recipe to Config, and then its flags.
# Augmentation and regularization that neither sets are off. --supervised takes its recipe from BASELINES instead
# (plumbing/baselines.py): the network, the image size, the length and the learning rate.
SEGMENTATION = dict(weight=1.0, sum_classes=True, clean_targets=True, ramp_up=0.1, ramp_down=0.5, cutmix=0.5)
SHORT_SEGMENTATION = SEGMENTATION | dict(weight=0.5, weight_ramp_up=1.0, dice_weight=0.5, mix_labeled=False, alpha=0.99)
CLASSIFICATION = dict(weight=10.0, ramp_up=0.1, ramp_down=0.5, jitter=True, shift=2, noise=0.15, dropout=0.1)
RECIPES: common.Recipes = {
    "mnist": dict(
        labeled=100, crop=28, backbone="resnet8w", zca=False,
        mirror=False, shift=0, warp=0.35, cutout=0.15, noise=0.15, dropout=0.1,
        epochs=27, steps_per_epoch=150, batch_size=48, labeled_ratio=1 / 6, eval_every=7,
        lr=0.01, ramp_up=0.15, ramp_down=0.6, weight=60.0,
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
        weight=4.0, sum_classes=True, clean_targets=True, ramp_up=0.2, ramp_down=0.5,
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
        labeled_ratio=0.5, cutmix=1.0, weight=64.0, clean_targets=True, ramp_up=0.2, ramp_down=0.5,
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
