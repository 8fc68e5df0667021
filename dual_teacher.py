"""Dual Teacher (Na, Ha, Chang, Han & Hwang, NeurIPS 2023, arXiv 2310.18640).

A single exponential moving average (EMA) of the student becomes coupled to it, errors included. So two temporary
teachers alternate every epoch: the active one predicts the pseudo-labels and gets the EMA updates, while the inactive
one is unchanged and so stays different from the student.
"""

import copy
import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import common
from common import BASELINES, IGNORE, Batch, MixMaskFunction, Network, View, flag, masked_cross_entropy, roll_batch


@dataclass
class Config(common.Settings):
    # The paper's PASCAL VOC experiment. Every field is a flag; RECIPES, below, has the values for other data.
    dataset: str = "voc"
    labeled: int | None = 1464
    backbone: str = "resnet50"  # in DeepLabV3+
    weights: str = "imagenet"
    size: int = 500  # segmentation: an image's longer side, at most
    zoom: float = 2.0  # segmentation: the weak view scales by 1/2 to 2, crops and flips
    crop: int = 320
    epochs: int = 80  # passes over the unlabeled images
    batch_size: int = 8  # unlabeled images per step
    labeled_ratio: float = 1.0  # and as many labeled ones
    optimizer: Literal["sgd", "adamw"] = flag("adamw", "SGD has momentum 0.9")
    lr: float = 4e-5  # the backbone's peak learning rate
    head_lr: float = 10.0  # a multiplier, for the layers after the backbone
    weight_decay: float = 0.05
    teachers: int = flag(2, "number of temporary teachers", minimum=1, maximum=16)
    alpha: float = flag(0.99, "EMA decay of the active teacher", maximum=1)
    mixes: str = flag("cutmix,classmix", "the pool of strong augmentations: cutmix, classmix, objectmix, mixup")
    threshold: float = 0.95  # τ, the confidence that a pseudo-label needs
    unsupervised_weight: float = flag(1.0, "lambda_u, the weight of the student's loss on the strong view")
    consistency_weight: float = flag(0.2, "lambda_c, the weight of the sub-model's loss on the weak view")
    drop_rate: float = flag(0.1, "the sub-model's stochastic depth rate in the last block", maximum=0.9)

    # Not in the paper, and off in its experiment. Short runs and rare classes need them.
    ema_warmup: int = flag(0, "limit the EMA decay to step / (step + ema_warmup); 0 is off")
    ramp_up: float = flag(0.0, "fraction of all steps over which lambda_u and lambda_c ramp up from 0", maximum=1)
    mix_chance: float = flag(1.0, "probability that an image is mixed", maximum=1)
    clean_statistics: bool = flag(False, "the strong view does not update batch norm's running statistics")


OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "sgd": partial(torch.optim.SGD, momentum=0.9),
    "adamw": torch.optim.AdamW,
}
MIXES: dict[str, MixMaskFunction] = {
    "cutmix": common.create_cutmix_mask,
    "classmix": common.create_classmix_mask,
    "objectmix": common.create_objectmix_mask,
    "mixup": common.create_mixup_mask,
}


def sample_mix_schedule(config: Config) -> list[MixMaskFunction]:
    """A strong augmentation for each epoch, sampled from the pool such that consecutive epochs differ."""
    pool = common.select_mixes(config.mixes, MIXES, config)
    rng = random.Random(config.seed)
    schedule = pool[:1]
    while len(schedule) < config.epochs:
        candidates = [mix for mix in pool if mix is not schedule[-1]]
        schedule.append(rng.choice(candidates or pool))
    return schedule


def threshold_predictions(probabilities: Tensor, valid: Tensor, threshold: float) -> tuple[Tensor, Tensor]:
    """The predicted classes, and the pseudo-labels ŷ: the same, with IGNORE on padding and below the threshold τ."""
    confidence, predictions = probabilities.max(1)
    return predictions, predictions.where((confidence >= threshold) & (valid > 0), IGNORE)


def compute_unsupervised_loss(logits: Tensor, pseudo_labels: Tensor, valid: Tensor, mix_mask: Tensor) -> Tensor:
    """L_unsup = m·CE(own ŷ) + (1 − m)·CE(the other image's ŷ), averaged over the mixed image without its padding."""
    log_probabilities = logits.log_softmax(1)
    own_loss = F.nll_loss(log_probabilities, pseudo_labels, reduction="none")
    other_loss = F.nll_loss(log_probabilities, roll_batch(pseudo_labels), reduction="none")
    return common.blend(own_loss, other_loss, mix_mask).sum() / common.mix_batch(valid, mix_mask).sum().clamp(min=1)


def compute_consistency_loss(submodel_logits: Tensor, pseudo_labels: Tensor, valid: Tensor) -> Tensor:
    """L_cons = CE(sub-model on the weak view, ŷ), the paper's implicit consistency loss."""
    return masked_cross_entropy(submodel_logits, pseudo_labels, valid)


def get_drop_rates(block_count: int, max_rate: float, device: torch.device) -> Tensor:
    """Stochastic depth: the sub-model's probability of skipping a block rises linearly with depth."""
    return torch.linspace(0, max_rate, block_count, device=device)


def forward_submodel(student: Network, images: Tensor, config: Config) -> Tensor:
    """The student under stochastic depth, with its own sample of blocks for each image."""
    drop_rates = get_drop_rates(student.block_count, config.drop_rate, images.device)
    return student(images, drop_rates.expand(len(images), -1))


def get_ema_decay(config: Config, step: int, update_count: int) -> float:
    """α, or less at first: a teacher's first update copies the student, and the next ones give the arithmetic mean."""
    return min(config.alpha, update_count / (update_count + 1), (step + 1) / (step + 1 + config.ema_warmup))


def update_ema_teacher(teacher: nn.Module, student: nn.Module, ema_decay: Tensor) -> None:
    """θ_t ← αθ_t + (1 − α)θ_s. This includes batch-norm statistics, since a teacher predicts in evaluation mode."""
    teacher_state = common.get_parameters_and_statistics(teacher)
    common.update_ema(teacher_state, common.get_parameters_and_statistics(student), ema_decay)


def get_rampup_weight(progress: float, length: float) -> float:
    """T², as T goes from 0 to 1 over the first `length` of the run."""
    return (progress / length) ** 2 if progress < length else 1.0


def train(config: Config) -> common.Result:
    mix_schedule = [] if config.supervised else sample_mix_schedule(config)
    data = common.load_data(config)
    student = common.build_network(config, data)
    optimizer_class = OPTIMIZERS[config.optimizer]
    if config.supervised:
        return common.train_supervised(student, data, optimizer_class)

    teachers = nn.ModuleList(copy.deepcopy(student) for _ in range(config.teachers)).eval().requires_grad_(False)
    parameters = common.get_parameter_groups(student, config)
    optimizer = optimizer_class(parameters, weight_decay=config.weight_decay, fused=True)
    run = common.Run(data, optimizer, student=student, teachers=teachers)

    @run.compiled  # only for speed, like run.graphed
    def predict_pseudo_labels(batch: Batch, teacher: Network) -> tuple[View, View, Tensor, Tensor, Tensor]:
        """The active teacher labels the weak view of the unlabeled images."""
        labeled, weak = common.create_weak_view(batch, data).split(data.labeled_batch_size)
        probabilities = teacher(data.normalize(weak.images)).softmax(1)
        predictions, pseudo_labels = threshold_predictions(probabilities, weak.valid, config.threshold)
        return labeled, weak, probabilities, predictions, pseudo_labels

    @run.compiled
    def compute_losses(labeled: View, weak: View, pseudo_labels: Tensor, mix_mask: Tensor) -> tuple[Tensor, ...]:
        labeled, _ = common.apply_cutmix(labeled, data)  # off in the paper
        strong_images = common.mix_batch(common.create_strong_view(weak.images, data), mix_mask)

        # One forward pass per view, so that batch norm does not pool them. The settings for noise (jitter, warp,
        # cutout) apply to the labeled view alone; the strong view's augmentation is fixed.
        labeled_logits = student(common.create_noisy_input(labeled.images, data))
        with common.freeze_statistics(student, enabled=config.clean_statistics):
            strong_logits = student(data.normalize(strong_images))
        submodel_logits = forward_submodel(student, data.normalize(weak.images), config)

        supervised = masked_cross_entropy(labeled_logits, labeled.labels, labeled.labels != IGNORE)
        supervised = supervised + common.compute_dice_term(labeled_logits, labeled.labels, config)  # 0 in the paper
        unsupervised = compute_unsupervised_loss(strong_logits, pseudo_labels, weak.valid, mix_mask)
        consistency = compute_consistency_loss(submodel_logits, pseudo_labels, weak.valid)
        return supervised, unsupervised, consistency, strong_images

    @run.graphed  # the floats that the loop passes arrive as tensors
    def train_step(
        batch: Batch, teacher: Network, create_mix_mask: MixMaskFunction, lr: Tensor, ema_decay: Tensor, rampup: Tensor
    ) -> dict[str, Tensor]:
        labeled, weak, probabilities, predictions, pseudo_labels = predict_pseudo_labels(batch, teacher)
        mix_mask = create_mix_mask(weak.images, predictions, data.class_count)  # not compiled: it changes every epoch
        mix_mask = common.apply_mix_probability(mix_mask, config.mix_chance)
        supervised, unsupervised, consistency, strong_images = compute_losses(labeled, weak, pseudo_labels, mix_mask)

        # L = L_sup + λ_u·L_unsup + λ_c·L_cons
        unlabeled_loss = config.unsupervised_weight * unsupervised + config.consistency_weight * consistency
        common.step_optimizer(optimizer, supervised + rampup * unlabeled_loss, lr, run.scaler)
        update_ema_teacher(teacher, student, ema_decay)

        run.record_views(weak, probabilities, strong_images, mix=(pseudo_labels, roll_batch(pseudo_labels), mix_mask))
        confident = common.masked_mean(pseudo_labels != IGNORE, weak.valid)
        return dict(supervised=supervised, unsupervised=unsupervised, consistency=consistency, confident=confident)

    for epoch in run.iterate_epochs():
        # Switch the teacher and the strong augmentation.
        completed_turn_count, teacher_index = divmod(epoch, config.teachers)
        teacher = teachers[teacher_index]
        mix = mix_schedule[epoch]

        first_update = completed_turn_count * config.steps_per_epoch
        for update_count, batch in enumerate(data.iterate_batches(epoch), first_update):
            lr = common.get_polynomial_lr(config, run.progress)
            ema_decay = get_ema_decay(config, run.step, update_count)
            rampup = get_rampup_weight(run.progress, config.ramp_up)
            losses = train_step(batch, teacher=teacher, create_mix_mask=mix, lr=lr, ema_decay=ema_decay, rampup=rampup)
            run.log_step(losses)
        run.end_epoch(student=student, teacher=teacher, resting=teachers[teacher_index - 1])  # the inactive teacher
    return run.result


# Our settings for other data; none is from the paper. A run applies one recipe to Config, and then its flags.
# Augmentation and regularization that neither sets are off. --supervised takes its recipe from BASELINES instead
# (plumbing/baselines.py): the network, the image size, the length and the learning rate.
SEGMENTATION = dict(ramp_up=0.2, clean_statistics=True)  # else early pseudo-labels can erase a rare class for good
CLASSIFICATION = dict(mixes="cutmix,mixup")
SHORT_SEGMENTATION = dict(
    mixes="cutmix,objectmix", mix_chance=0.5, ramp_up=1.0,
    unsupervised_weight=0.2, consistency_weight=0.04, drop_rate=0.05, clean_statistics=True,
)  # fmt: skip
SHORT_CLASSIFICATION = dict(mixes="cutmix,mixup", threshold=0.7, ramp_up=1.0, ema_warmup=50)
RECIPES: common.Recipes = {
    "mnist": dict(
        labeled=100, crop=28, backbone="resnet8", weights="none",
        mirror=False, warp=0.5, cutout=0.1, cutout_bars=True, mixes="cutmix,mixup", mix_chance=0.1,
        epochs=54, steps_per_epoch=100, batch_size=32, labeled_ratio=0.25, eval_every=18,
        lr=0.02, head_lr=1.0, weight_decay=0.02, threshold=0.5, ramp_up=0.15, ema_warmup=50,
    ),
    "cifar10": dict(
        labeled=4000, crop=32, backbone="resnet18", weights="none",
        weak_shift=4, mixes="cutmix,mixup",
        epochs=200, batch_size=192, labeled_ratio=1 / 3,
        optimizer="sgd", lr=0.1, head_lr=1.0, weight_decay=5e-4, threshold=0.9, unsupervised_weight=2.0,
    ),
    "shapes-cls": dict(
        labeled=12, crop=32, backbone="resnet8", weights="none",
        weak_shift=2, jitter=True, mixes="cutmix,mixup",
        epochs=20, steps_per_epoch=100, batch_size=32,
        lr=0.005, head_lr=1.0, weight_decay=1e-4,
    ),
    "shapes-seg": dict(
        labeled=16, crop=48, backbone="unet", weights="none",
        zoom=1.25, jitter=True, mixes="cutmix,objectmix",
        epochs=20, steps_per_epoch=100, batch_size=8,
        lr=0.01, head_lr=1.0, weight_decay=1e-4, dice_weight=1.0, threshold=0.0, ramp_up=0.1, ema_warmup=50,
    ),
    "cityscapes": BASELINES["cityscapes"],
    "ade20k": BASELINES["ade20k"],
    # For a directory of your own.
    "segmentation": BASELINES["segmentation"] | SEGMENTATION,
    "classification": BASELINES["classification"] | CLASSIFICATION,
    # With --small: alone, with a ResNet as --backbone, or with --weights none.
    "small segmentation": BASELINES["small segmentation"] | SHORT_SEGMENTATION,
    "small classification": BASELINES["small classification"] | SHORT_CLASSIFICATION,
    "small resnet segmentation": BASELINES["small resnet segmentation"] | SHORT_SEGMENTATION,
    "small resnet classification": BASELINES["small resnet classification"] | SHORT_CLASSIFICATION,
    "scratch segmentation": BASELINES["scratch segmentation"] | dict(
        labeled_ratio=0.5, cutmix=0.0, mixes="cutmix,objectmix",
        threshold=0.0, ramp_up=0.1, ema_warmup=50, clean_statistics=True,
    ),
    "scratch classification": BASELINES["scratch classification"] | SHORT_CLASSIFICATION,
    # With a vit_* as --backbone.
    "transformer segmentation": BASELINES["transformer segmentation"],
    "transformer classification": BASELINES["transformer classification"] | CLASSIFICATION,
    "transformer cifar10": BASELINES["transformer cifar10"] | CLASSIFICATION,
}  # fmt: skip

if __name__ == "__main__":
    with common.handle_usage_errors():
        train(common.read_flags(Config, RECIPES))
