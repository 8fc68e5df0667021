"""Loading a trained run and the images to apply it to, for tools.predict and tools.export."""

import argparse
import importlib
import sys
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import nn

import common
from common import Batch, Example, UsageError
from plumbing.config import BaseSettings
from plumbing.data import layouts
from plumbing.data.classes import Classes
from plumbing.data.examples import check_contrast, infer_intensity_range, inspect_files
from plumbing.data.images import IntensityRange
from plumbing.data.lists import select_examples
from plumbing.data.splits import STORED_EXAMPLE_DESCRIPTION, list_examples
from plumbing.models.custom_network import NetworkFactory
from plumbing.models.windows import Prediction, predict_in_windows
from plumbing.training.checkpoints import load_checkpoint
from plumbing.training.output_directory import VALIDATION_LIST
from plumbing.training.precision import adapt_stored_precision, select_precision


class TrainedRun(NamedTuple):
    model: nn.Sequential  # images [B, 3, H, W] in [0, 1] -> logits
    classes: Classes
    config: BaseSettings

    def predict_labels(self, batch: Batch) -> Prediction:
        """What `common.Data.predict_labels` does during training."""
        normalize, network = self.model
        predict = partial(common.predict_logits, network, normalize)
        return predict_in_windows(predict, batch, len(self.classes.names), self.config)


def add_arguments(parser: argparse.ArgumentParser, input_help: str) -> None:
    parser.add_argument("run", type=Path, help="a run's directory")
    parser.add_argument("input", type=Path, nargs="?", help=f"{input_help}; by default, the run's validation images")
    parser.add_argument("--network", metavar="FILE.py:CLASS", help="your own network, if the run had one")


def import_network(reference: str | None) -> NetworkFactory | None:
    if not reference:
        return None
    file_name, _, class_name = reference.rpartition(":")
    sys.path.insert(0, str(Path(file_name).parent.absolute()))
    try:
        return getattr(importlib.import_module(Path(file_name).stem), class_name)
    except (ImportError, AttributeError, ValueError) as error:
        raise UsageError(f"cannot import --network {reference} ({error}). Give it as FILE.py:CLASS.") from None


def load_run(
    path: str | Path, device: str = BaseSettings.device, network: NetworkFactory | None = None, precision: str = ""
) -> TrainedRun:
    """The network that the run reports, in evaluation mode. Needs neither the training data nor a connection.

    `network` is your own class, if the run had one: a checkpoint holds its name, and never imports it.
    `precision` is the run's by default.
    """
    return restore_run(load_checkpoint(Path(path)), Path(path), device, network, precision)


def restore_run(
    checkpoint: dict[str, Any], path: Path, device: str, network: NetworkFactory | None, precision: str = ""
) -> TrainedRun:
    if "format" not in checkpoint:
        raise UsageError(f"{path} is not a run's checkpoint. Give the directory that a training script wrote.")
    if (name := checkpoint.get("own_network")) and not network:
        raise UsageError(f"{path} was trained with your own {name}. Add --network FILE.py:{name}")

    stored = checkpoint["config"]
    config = BaseSettings(**{setting.name: stored[setting.name] for setting in fields(BaseSettings)})
    precision = select_precision(device, precision or adapt_stored_precision(stored, device))
    config.set_inferred(device=device, workers=BaseSettings.workers, precision=precision)
    config.segmentation = checkpoint["task"] == "segmentation"

    classes = Classes.from_dict(checkpoint["classes"])
    model = nn.Sequential(common.Normalize(config), common.Network(config, len(classes.names), network))
    try:
        model[0].load_state_dict(checkpoint["normalize"])
        model[1].load_state_dict(checkpoint[checkpoint["report"]])
    except RuntimeError:
        raise UsageError(f"the weights in {path} do not match this network. Use the code that trained them.") from None
    return TrainedRun(model.to(device).eval().requires_grad_(False), classes, config)


def get_run_directory(path: Path) -> Path:
    """`path` is that directory or its checkpoint."""
    return path if path.is_dir() else path.parent


def list_validation_examples(run_directory: Path, config: BaseSettings) -> list[Example]:
    if config.dataset not in common.SOURCES and not Path(config.dataset).is_dir():
        raise UsageError(f"the run's data set {config.dataset} is not available. Give the images after the run.")
    listing, _ = list_examples(config)
    return listing.val or select_examples(listing.train, run_directory / VALIDATION_LIST, STORED_EXAMPLE_DESCRIPTION)


def list_classified_inputs(directory: Path, class_names: list[str]) -> list[Example]:
    """An image in a subdirectory that is named after a class, in any letter case, has that label."""
    indices = {name.casefold(): index for index, name in enumerate(class_names)}
    examples = []
    for name, file in layouts.find_input_images(directory).items():
        parent = layouts.get_subdirectory(name)
        label = class_names.index(parent) if parent in class_names else indices.get(parent.casefold())
        inner_name = name if label is None else name.partition("/")[2]
        examples.append(Example(name, file, label, subdirectory=layouts.get_subdirectory(inner_name)))

    unknown = {example.subdirectory for example in examples if example.label is None} - {""}
    unknown = {name for name in unknown if name.lower() not in layouts.UNLABELED_NAMES}
    if unknown and any(example.label is not None for example in examples):
        raise UsageError(
            f"{directory / min(unknown)} is beside class directories but is not a class of the run, so a score would "
            "leave it out. Rename it to a class or to unlabeled."
        )
    return examples


def list_inputs(run_path: Path, path: Path | None, masks: Path | None, run: TrainedRun) -> list[Example]:
    """The images at `path`, with their true labels wherever the layout or `masks` gives them."""
    if path is None:
        return list_validation_examples(get_run_directory(run_path), run.config)
    if path.is_file():
        return [Example(path.stem, path, masks)]
    if not run.config.segmentation:
        return list_classified_inputs(path, run.classes.names)

    subset = layouts.find_subset(path)
    mask_suffix = "_labelIds" if run.config.dataset == "cityscapes" else ""
    return layouts.pair_with_masks(subset._replace(masks=masks or subset.masks), mask_suffix)


def select_intensity_range(examples: list[Example], trained: IntensityRange) -> IntensityRange:
    """For images of more than 8 bits: the run's range, unless the images clearly have another."""
    inferred = infer_intensity_range(examples)
    if not any(trained) or not any(inferred):
        return trained if any(trained) else inferred

    width_ratio = (inferred.white - inferred.black) / (trained.white - trained.black)
    ranges = [example.intensity_range for example in examples if example.intensity_range]
    is_mostly_inside = [np.ptp(np.clip(image_range, *trained)) >= np.ptp(image_range) / 2 for image_range in ranges]
    if width_ratio < 1 / 8 or np.mean(is_mostly_inside) < 0.5:
        raise UsageError(
            f"these images range from {inferred.black:g} to {inferred.white:g}, but the run's from {trained.black:g} "
            f"to {trained.white:g}. Give their black and white levels, as in --white {inferred.white:g}."
        )
    return trained


def inspect_inputs(examples: list[Example], run: TrainedRun, intensity_range: IntensityRange) -> None:
    """Validate the files, and set the run's black and white levels for them unless `intensity_range` gives those."""
    config = run.config
    inspect_files(examples)
    run.classes.validate_examples(examples)
    if not any(intensity_range):
        intensity_range = select_intensity_range(examples, IntensityRange(config.black, config.white))
    check_contrast(examples, intensity_range)
    config.black, config.white = intensity_range
