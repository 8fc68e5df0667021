"""Train and draw Mean Teacher's Figure 1 and the two moons, with the scripts' own loss functions."""

import argparse
import copy
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import common
from mean_teacher import compute_consistency_loss, get_rampup_weight, update_ema_teacher
from temporal_ensembling import accumulate_predictions, correct_startup_bias

from . import plot

Predictor = Callable[[Tensor], Tensor]  # from points to class probabilities
LABELED = torch.tensor([[-1.0], [1.0]])
LABELS = torch.tensor([0, 1])
UNLABELED = torch.tensor([[0.3]])
MOON_METHODS = ("supervised", "Pi model", "Temporal Ensembling", "Mean Teacher")


def create_mlp(in_features: int, seed: int) -> nn.Module:
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(in_features, 48), nn.ReLU(), nn.Linear(48, 48), nn.ReLU(), nn.Linear(48, 2))


def add_noise(points: Tensor, std: float = 0.2) -> Tensor:
    return points + std * torch.randn_like(points)


def fit_model(model: nn.Module, compute_loss: Callable[[int], Tensor], step_count: int) -> Predictor:
    optimizer = torch.optim.Adam(model.parameters(), 0.01, fused=True)
    for step in range(step_count):
        optimizer.param_groups[0]["lr"] = 0.01 * min(1, 3 * (1 - step / step_count))
        optimizer.zero_grad()
        compute_loss(step).backward()
        optimizer.step()
    return lambda points: model(points).softmax(1).detach()


def fit_line(seed: int, labeled_std: float = 0.2, predict_targets: Predictor | None = None) -> Predictor:
    """Two labeled points and, given `predict_targets`, noisy copies of one unlabeled point."""
    model = create_mlp(1, seed)
    unlabeled = UNLABELED.repeat(32, 1)

    def compute_loss(step: int) -> Tensor:
        logits = model(add_noise(LABELED.repeat(16, 1), labeled_std))
        supervised = F.cross_entropy(logits, LABELS.repeat(16), label_smoothing=0.04)
        if not predict_targets:
            return supervised
        predictions = model(add_noise(unlabeled)).softmax(1)
        return supervised + 10 * compute_consistency_loss(predictions, predict_targets(unlabeled), torch.ones(32))

    return fit_model(model, compute_loss, step_count=250)


def draw_figure_one() -> Any:
    teachers = [fit_line(seed) for seed in range(5)]
    panels: list[tuple[str, int, Predictor | None]] = [  # the title, the teacher count and the target function
        ("(a) no regularization", 0, None),
        ("(b) noise on labeled points", 0, None),
        ("(c) a clean teacher's target", 1, teachers[0]),
        ("(d) a noisy teacher's target", 1, lambda x: teachers[0](add_noise(x))),
        ("(e) an ensemble's target", 5, lambda x: torch.stack([teacher(add_noise(x)) for teacher in teachers]).mean(0)),
    ]
    figure, axes = plot.create_figure(1, 5, 3, 3.3)
    inputs = torch.linspace(-1.8, 1.8, 300)[:, None]
    for axis, (title, teacher_count, predict_targets) in zip(axes, panels, strict=True):
        labeled_std = 0 if axis is axes[0] else 0.2
        for teacher in teachers[:teacher_count]:
            axis.plot(inputs, teacher(inputs)[:, 1], color="silver", label="teacher")
        axis.plot(inputs, fit_line(0, labeled_std, predict_targets)(inputs)[:, 1], "k", label="student")
        if labeled_std:
            axis.plot(add_noise(LABELED.repeat(12, 1)), LABELS.repeat(12), "C0.", alpha=0.4, label="noisy copies")
        axis.plot(LABELED, LABELS, "C0o", markersize=10, label="labeled")
        axis.axvline(UNLABELED.item(), color="C1", linestyle=":", label="unlabeled")
        if predict_targets:
            targets = predict_targets(UNLABELED.repeat(500, 1))[:, 1]
            axis.plot(add_noise(UNLABELED.repeat(12, 1)), targets[:12], "C1.", alpha=0.5, label="its targets")
            axis.plot(UNLABELED, targets.mean(), "C1o", markersize=11, fillstyle="none", mew=2, label="their mean")
        axis.set(title=title, xlabel="input")

    axes[0].set_ylabel("probability of class 1")
    handles = {line.get_label(): line for line in axes[-1].lines}
    figure.legend(handles.values(), handles, loc="outside lower center", ncols=len(handles))
    return figure


def create_moons(point_count: int = 300) -> tuple[Tensor, Tensor, Tensor]:
    """Points, their classes, and the indices of the six that are labeled."""
    torch.manual_seed(0)
    angles = torch.linspace(0, torch.pi, point_count // 2)
    upper = torch.stack([angles.cos() - 0.5, angles.sin() - 0.25], dim=1)
    labeled = (torch.tensor([0.15, 0.25, 0.4, 0.65, 0.75, 0.9]) * point_count).long()
    return 2 * add_noise(torch.cat([upper, -upper]), 0.06), torch.arange(point_count) // (point_count // 2), labeled


def fit_moons(method: str, step_count: int = 1200) -> Predictor:
    points, classes, labeled = create_moons()
    student = create_mlp(2, seed=0)
    teacher = copy.deepcopy(student).requires_grad_(False)
    ensemble = torch.zeros(len(points), 2)

    def compute_loss(step: int) -> Tensor:
        logits = student(add_noise(points, 0.25))
        predictions = logits.softmax(1)
        supervised = F.cross_entropy(logits[labeled], classes[labeled])
        if method == "supervised":
            return supervised
        if method == "Pi model":
            targets = student(add_noise(points, 0.25)).softmax(1)
        elif method == "Temporal Ensembling":
            targets = correct_startup_bias(ensemble, torch.tensor(step), 0.6)
            ensemble.copy_(accumulate_predictions(ensemble, predictions.detach(), 0.6))
        else:
            update_ema_teacher(teacher, student, torch.tensor(0.8))
            targets = teacher(add_noise(points, 0.25)).softmax(1)
        consistency = compute_consistency_loss(predictions, targets, torch.ones(len(points)))
        return supervised + 10 * get_rampup_weight(step / step_count, 0.4) * consistency

    return fit_model(student, compute_loss, step_count)


def draw_moons() -> Any:
    points, classes, labeled = create_moons()
    figure, axes = plot.create_figure(1, 4, 3.7, 3.3)
    grid = common.create_pixel_grid(120, 160, points.device) * torch.tensor([3.8, 2.6])
    for axis, method in zip(axes, MOON_METHODS, strict=True):
        predict = fit_moons(method)
        probabilities = predict(grid.flatten(0, 1))[:, 1].view(grid.shape[:2])
        axis.contourf(*grid.unbind(-1), probabilities, [-1, 0.5, 2], colors=["C0", "C1"], alpha=0.2)
        axis.plot(*points.T, ".", color="gray", markersize=3, label="unlabeled")
        for class_index, indices in enumerate(labeled.chunk(2)):
            axis.plot(*points[indices].T, f"C{class_index}o", mec="k", label=f"labeled, class {class_index}")
        error = (predict(points).argmax(1) != classes).float().mean()
        axis.set(title=f"{method}: {error:.0%} error", xlabel="x", ylabel="y")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    return figure


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("studies"), help="the output directory (default: studies)")
    output_directory = parser.parse_args(argv).out
    plot.save_figure(draw_figure_one(), output_directory / "figure-1.png")
    plot.save_figure(draw_moons(), output_directory / "moons.png")


if __name__ == "__main__":
    with common.handle_usage_errors():
        main()
