"""Scoring a run's networks on the validation images."""

from functools import partial
from pathlib import Path

from torch import nn

from .state import History, TrainingData
from .visualization import draw_samples


def evaluate_networks(
    networks: dict[str, nn.Module], reported: str, data: TrainingData, history: History, directory: Path
) -> None:
    """Add each network's scores to the last row of the log. The `reported` one also gets per-class scores."""
    for name, network in networks.items():
        metrics = data.evaluate(network)
        history.rows[-1] |= {f"{name}_{key}": value for key, value in metrics.compute_summary().items()}
        if name == reported:
            history.per_class = metrics.compute_per_class().tolist()
        if name == reported and data.config.segmentation:
            predict = partial(data.predict_labels, network)
            draw_samples(predict, data.val, data.classes, data.config, directory / "samples.png")
