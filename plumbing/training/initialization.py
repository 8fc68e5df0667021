"""What a run takes from an earlier run or from a file: its split and its initial weights."""

from pathlib import Path
from typing import Any

from torch import nn

from ..config import BaseSettings, format_flag, validate_settings
from ..data.auto_settings import get_source_defaults
from ..data.classes import Classes
from ..data.datasets import SOURCES
from ..data.examples import compute_file_digest
from ..data.lists import write_example_list
from ..data.sampling import exclude_examples
from ..data.splits import StoredSplit, list_examples
from ..errors import UsageError
from ..files import read_text
from ..models.custom_network import CustomNetwork
from ..models.transformer import VisionTransformer
from ..models.weights import download_imagenet_weights, extract_backbone_weights, load_state_dict
from .checkpoints import load_checkpoint
from .migration import recover_holdout
from .output_directory import LABELED_LIST, VALIDATION_LIST, check_output_directory
from .precision import select_precision


def prepare_settings(config: BaseSettings) -> None:
    """Validate the settings, the device and --out, and infer what does not depend on the files."""
    validate_settings(config)
    check_output_directory(config)
    inferred = get_source_defaults(config) | {"precision": select_precision(config.device, config.precision)}
    if "labeled" not in vars(config).get("inherited", {}):  # an explicit labeled=None keeps all labels
        inferred.pop("labeled", None)
    config.set_inferred(**inferred)


def is_resuming(config: BaseSettings) -> bool:
    return bool(config.resume) and Path(config.resume, "checkpoint.pt").exists()


def read_stored_split(config: BaseSettings) -> StoredSplit:
    """What --resume, --split RUN/labeled.txt and --weights RUN determine about the split."""
    stored = StoredSplit()
    if config.weights not in ("imagenet", "none") and not is_resuming(config):
        stored = read_training_history(Path(config.weights), config)
        if config.split:  # it may list an image of that run's holdout
            stored = stored._replace(validation_list=None)
    if not config.resume and Path(config.split).name != LABELED_LIST:
        return stored

    directory = Path(config.resume) if config.resume else Path(config.split).parent
    if (directory / "checkpoint.pt").exists() and not (directory / VALIDATION_LIST).exists():
        read_training_history(directory, config)  # for format 1, this writes the validation list
    if (directory / VALIDATION_LIST).exists():
        stored = stored._replace(validation_list=directory / VALIDATION_LIST)
    if config.resume and (directory / LABELED_LIST).exists():
        stored = stored._replace(labeled_list=directory / LABELED_LIST)
    if is_resuming(config):
        stored = stored._replace(classes=Classes.from_dict(load_checkpoint(directory)["classes"]))
    return stored


def read_training_history(path: Path, config: BaseSettings) -> StoredSplit:
    """The digests of a run's training images, which must never become validation images, and a format-1 holdout."""
    checkpoint = load_checkpoint(path)
    if "learnt" in checkpoint:
        return StoredSplit(training_digests=frozenset(checkpoint["learnt"].tolist()))
    if "format" not in checkpoint or config.dataset in SOURCES:
        return StoredSplit()

    # Format 1 stored no digests: assume every image of its data set, except a holdout that can be recovered.
    directory = path if path.is_dir() else path.parent
    train, val, _ = list_examples(config)[0]
    labeled_list = directory / LABELED_LIST
    labeled_names = set(read_text(labeled_list).splitlines()) if labeled_list.exists() else set()
    has_same_names = bool(labeled_names) and labeled_names <= {example.name for example in train}
    if val or not (has_same_names or checkpoint["config"]["dataset"] == config.dataset):
        return StoredSplit()

    holdout = recover_holdout(checkpoint, train, labeled_names) if has_same_names else []
    is_complete = checkpoint["config"]["unlabeled"] or checkpoint["count"] + len(holdout) == len(train)
    validation_list = None
    if holdout and is_complete and labeled_names.isdisjoint(example.name for example in holdout):
        validation_list = directory / VALIDATION_LIST
        write_example_list(validation_list, holdout)
        train = exclude_examples(train, holdout)
    digests = frozenset(compute_file_digest(example.image) for example in train if isinstance(example.image, Path))
    return StoredSplit(validation_list=validation_list, training_digests=digests)


def load_initial_weights(network: Any, normalize: nn.Module, classes: Classes, config: BaseSettings) -> None:
    """Apply --weights: the published weights, a backbone's state dict, or an earlier run."""
    is_published = config.weights == "imagenet"
    if config.weights == "none" or (is_published and isinstance(network.backbone, VisionTransformer | CustomNetwork)):
        return  # timm has loaded its own
    path = download_imagenet_weights(config.backbone) if is_published else Path(config.weights)
    checkpoint = load_checkpoint(path)
    if "format" not in checkpoint:
        backbone = getattr(network.backbone, "net", network.backbone)
        load_state_dict(backbone, extract_backbone_weights(checkpoint, backbone), path)
        print(f"Loaded the backbone from {path}")
        return

    for name in ("backbone", "zca", "crop") if config.zca else ("backbone", "zca"):
        expected = checkpoint["config"][name]
        if getattr(config, name) != expected:
            raise UsageError(
                f"{path} was trained with {name} {expected}. Drop {format_flag(name)}, or give that value."
            )
    load_state_dict(normalize, checkpoint["normalize"], path)

    weights = checkpoint[checkpoint["report"]]
    trained = Classes.from_dict(checkpoint["classes"])
    was_unnamed = checkpoint["task"] == "segmentation" and trained.names == [*map(trained.format_value, trained.values)]
    has_same_classes = trained.names == classes.names or (was_unnamed and trained.values == classes.values)
    if not has_same_classes:
        weights |= network.last.state_dict(prefix="last.")
    load_state_dict(network, weights, path)
    loaded_part = "the whole network" if has_same_classes else "all but the last layer (the classes differ)"
    print(f"Loaded {loaded_part} from {path}")
