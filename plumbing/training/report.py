"""What a run prints when it starts and when it ends, and result.json."""

import math
import textwrap
from pathlib import Path
from typing import Any

from ..config import SCRATCH_BACKBONES, get_hyperparameters
from ..files import write_json
from .output_directory import format_resume_command, get_script_path
from .state import History, TrainingData

Result = dict[str, Any]  # the content of result.json, and the output directory under "folder"


def print_setup(data: TrainingData, custom_network: str, directory: Path, compiling: bool, graphing: bool) -> None:
    config = data.config
    classes = data.classes
    names = classes.names
    if config.segmentation:
        names = [f"{name} ({classes.format_value(value)})" for name, value in zip(names, classes.values, strict=True)]
    print(f"{len(data.labeled)} labeled, {len(data.unlabeled)} unlabeled, {len(data.val)} validation images")
    print(f"{len(names)} classes: {', '.join(names)}")

    settings = get_hyperparameters(config) | {"backbone": custom_network or config.backbone}
    pairs = [f"{name}={value:g}" if isinstance(value, float) else f"{name}={value}" for name, value in settings.items()]
    print(textwrap.fill(" ".join(pairs), 120, break_on_hyphens=False))

    mode = "compiled" if compiling else "not compiled"
    if graphing:
        mode += ", as a CUDA graph"
    elif data.device.type == "cuda" and not config.eager:
        mode += ", no CUDA graph (that needs an optimizer with fused=True)"
    print(f"{config.epochs * config.steps_per_epoch} steps on {config.device} in {config.precision}, {mode}")

    has_small_network = config.small or (config.backbone in SCRATCH_BACKBONES and config.backbone != "convnet13")
    if config.device == "cpu" and not has_small_network:
        print("This recipe is for a GPU; the progress bar shows the remaining time.")
        print("For a shorter run, pass --small, or try --dataset mnist or shapes-seg.")
    print(f"If interrupted, continue with: {format_resume_command(config, directory)}")


def format_class_scores(names: list[str], scores: list[float]) -> str:
    cells = ("n/a" if math.isnan(score) else f"{score:.1f}" for score in scores)
    return "\n".join(f"{name:>24} {cell:>6}" for name, cell in zip(names, cells, strict=True))


def report_result(data: TrainingData, reported: str, history: History, directory: Path) -> Result:
    """Write and print the last step's score."""
    metric = data.config.metric
    result: Result = {
        "metric": metric,
        "score": history.rows[-1][f"{reported}_{metric}"],
        "network": reported,
        "labeled": len(data.labeled),
        "unlabeled": len(data.unlabeled),
        "classes": data.classes.names,
        "per_class": [None if math.isnan(score) else score for score in history.per_class],
        "seconds": history.elapsed_seconds,
        "script": get_script_path(data.config).stem,
    }
    write_json(directory / "result.json", result)
    print(format_class_scores(data.classes.names, history.per_class))
    print(f"{reported} {metric} {result['score']:.2f} after {result['seconds']:.0f} s, saved in {directory}")
    return result | {"folder": directory}
