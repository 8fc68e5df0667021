"""The Pi model (Laine & Aila, ICLR 2017, arXiv 1610.02242).

The target for an unlabeled image is the same network's second opinion, under other noise.
"""

import itertools
import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

import common
from common import Batch, average, flag, noisy_input


@dataclass
class Config(common.Settings):
    epochs: int = flag(300, "the ramps stretch to fit", least=1)
    batch_size: int = flag(100, "images from the pool in a step", least=2)
    labeled_ratio: float = flag(0.0, "labeled images added per pool image; 0 leaves them in the pool instead")
    lr: float = flag(0.003, "Adam's peak learning rate")
    ramp_up: float = flag(80 / 300, "the share of the run in which the learning rate and the weight rise", most=1)
    ramp_down: float = flag(50 / 300, "the share of the run in which the learning rate and beta1 fall", most=1)
    noise: float = flag(0.15, "deviation of the Gaussian noise on each pass")
    dropout: float = flag(0.5, "dropout rate", most=0.99)
    zca: bool = flag(True, "classification: whiten the images")
    weight: float = flag(100.0, "w_max, the consistency loss's weight before scaling by the labeled share")
    passes: int = flag(2, "noisy passes; more give Sajjadi et al.'s transformation/stability loss", least=2)


RECIPES: common.Recipes = {  # The paper has one for CIFAR-10 only. These are ours.
    "segmentation": dict(epochs=80, lr=5e-5, ramp_up=0.1, ramp_down=0.5, weight=20.0),
    "folder classification": dict(backbone="resnet18", batch_size=32, labeled_ratio=1.0, lr=1e-4, weight=10.0),
    "shapes-cls": dict(epochs=20, steps_per_epoch=120, batch_size=32, labeled_ratio=0.5, lr=0.005, weight=5.0),
    "shapes-seg": dict(epochs=20, steps_per_epoch=100, lr=0.005, dropout=0.1, weight=5.0),
    "transformer": dict(lr=5e-6, head_lr=40.0, dropout=0.1),
}


def ramp_up(progress: float, length: float) -> float:
    """exp(−5(1 − T)²), as T goes from 0 to 1 over the start of the run."""
    return math.exp(-5 * (1 - progress / length) ** 2) if progress < length else 1.0


def ramp_down(progress: float, length: float) -> float:
    """exp(−12.5T²), as T goes from 0 to 1 over the end of the run."""
    return math.exp(-12.5 * (1 - (1 - progress) / length) ** 2) if 1 - progress < length else 1.0


def supervised_loss(logits: Tensor, labels: Tensor, valid: Tensor) -> Tensor:
    """Cross-entropy summed over what is labeled, but divided by the size of the whole batch."""
    return average(F.cross_entropy(logits, labels, reduction="none"), valid)


def consistency_loss(predictions: Tensor, targets: Tensor, valid: Tensor) -> Tensor:
    """The squared difference of two softmax outputs, averaged over images and classes."""
    return average((predictions - targets).square().mean(1), valid)


def stability_loss(passes: list[Tensor], valid: Tensor) -> Tensor:
    """The mean consistency loss over all pairs of passes. Gradients flow through both sides."""
    return torch.stack([consistency_loss(a, b, valid) for a, b in itertools.combinations(passes, 2)]).mean()


def train(config: Config) -> None:
    data = common.load_data(config)
    student = common.build_network(config, data)
    optimizer = torch.optim.Adam(common.parameter_groups(student, config), fused=True)
    run = common.Run(data, optimizer, student=student)

    @run.compiled
    def losses(batch: Batch) -> tuple[Tensor, Tensor]:
        view = common.weak_view(batch, data)
        logits = student(noisy_input(view.images, data))
        supervised = supervised_loss(logits, view.labels, view.valid)
        if config.supervised:
            return supervised, torch.zeros_like(supervised)
        others = [student(noisy_input(view.images, data)).softmax(1) for _ in range(config.passes - 1)]
        return supervised, stability_loss([logits.softmax(1), *others], view.valid)

    @run.graphed  # the floats that the loop passes arrive as tensors
    def step(batch: Batch, lr: Tensor, weight: Tensor) -> dict[str, Tensor]:
        supervised, consistency = losses(batch)
        run.optimize(supervised + weight * consistency, lr)
        return {"supervised": supervised, "consistency": consistency}

    for epoch in run.epochs():
        for batch in data.batches(epoch):
            up, down = ramp_up(run.progress, config.ramp_up), ramp_down(run.progress, config.ramp_down)
            for group in optimizer.param_groups:
                group["betas"] = round(0.5 + 0.4 * down, 2), 0.999  # rounded: each value is a new CUDA graph
            lr, weight = config.lr * up * down, config.weight * data.labeled_share * up
            run.log(step(batch, lr=lr, weight=weight))
        run.end_epoch(student=student)


if __name__ == "__main__":
    with common.short_errors():
        train(common.read_flags(Config, RECIPES))
