"""From a data set's files to disjoint labeled, unlabeled and validation examples."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ..config import BaseSettings
from ..errors import UsageError
from . import layouts
from .classes import MAX_CLASSES, Classes, read_directory_classes, remove_ignored_classes
from .datasets import SOURCES, locate_dataset
from .examples import Example, Listing, inspect_images, inspect_labels
from .lists import select_examples
from .sampling import (
    exclude_examples,
    order_by_class_coverage,
    select_unstratified,
    select_validation_examples,
    shuffle_examples,
)
from .sources import Origins, find_origins, ignore_subdirectories, select_independent

# Completes the error message of select_examples for a stored list.
STORED_EXAMPLE_DESCRIPTION = "labeled image: the data have changed. Restore them or start a new run"
GROUPING_HINT = "If independent images look nearly identical, pass --no-group-sources."


class StoredSplit(NamedTuple):
    """The parts of a split that were determined earlier."""

    labeled_list: Path | None = None  # replaces both config.split and the selection by config.seed
    validation_list: Path | None = None  # used only if the data set has no validation subset
    classes: Classes | None = None  # replaces the class table of the data set
    training_digests: frozenset[int] = frozenset()  # of the images that config.weights was trained on


class Split(NamedTuple):
    classes: Classes
    labeled: list[Example]  # all candidates; those to keep come first and cover every class
    unlabeled: list[Example]
    val: list[Example]


def list_examples(config: BaseSettings) -> tuple[Listing, list[Example]]:
    """The data set, and the images in --unlabeled. That may be a data set's root, so masks are excluded."""
    mask_directories = (*layouts.MASK_NAMES, "segmentationobject") if config.segmentation else ()
    if source := SOURCES.get(config.dataset):
        listing = source.read(locate_dataset(source, Path(config.data_dir)))
    else:
        listing = layouts.list_directory(Path(config.dataset))
        if not config.unlabeled:
            listing.train.extend(layouts.list_unlabeled(Path(config.dataset), mask_directories))

    for example in listing.val:
        if example.label is None:
            raise UsageError(f"{example.image} has no mask. Every validation image needs one.")
    if not config.unlabeled:
        return listing, []

    masks = {example.label.resolve() for example in listing.train + listing.val if isinstance(example.label, Path)}
    images = layouts.find_input_images(Path(config.unlabeled), mask_directories)
    images = {name: path for name, path in images.items() if path.resolve() not in masks}
    return listing, [Example(name, path, subdirectory=layouts.get_subdirectory(name)) for name, path in images.items()]


def find_classes(config: BaseSettings, names: list[str], examples: list[Example]) -> Classes:
    if not config.segmentation:
        return Classes(names, list(range(len(names))))
    if source := SOURCES.get(config.dataset):
        values = list(source.values or range(len(names)))
        return Classes(names, values, [value for value in source.ignored_values if value not in values])
    return read_directory_classes(layouts.find_class_file(Path(config.dataset)), examples, config.ignore)


def validate_classes(config: BaseSettings, classes: Classes, examples: list[Example]) -> None:
    limit = MAX_CLASSES[config.task]
    if not 2 <= len(classes.names) <= limit:
        raise UsageError(f"{config.dataset} has {len(classes.names)} classes; {config.task} requires 2 to {limit}.")
    classes.validate_examples(examples)


def check_bands(examples: list[Example]) -> None:
    if example := next((example for example in examples if example.has_fourth_band), None):
        raise UsageError(
            f"{example.image} has a fourth band that is not transparency, such as infrared, and networks take three. "
            "Save the three bands that you need as RGB."
        )


def hold_out(select: Callable[[Origins], list[Example]], origins: Origins) -> list[Example]:
    """Whole subdirectories if that is possible. If not, they are categories or containers, and not sources."""
    val = select(origins) or select(ignore_subdirectories(origins))
    if val:
        print(f"No val directory: holding out {len(val)} labeled images, listed in the run's validation.txt.")
    return val


def remove_validation_sources(split: Split, origins: Origins, filter_labeled: bool) -> Split:
    """Exclude from training what shares a source with a validation image."""
    classes, labeled, unlabeled, val = split
    without_subdirectories = ignore_subdirectories(origins)
    distinct = select_independent(labeled, val, without_subdirectories)
    independent = select_independent(labeled, val, origins)
    keeps_every_class = get_class_values(independent, classes) == get_class_values(distinct, classes)
    if not keeps_every_class or len(independent) < len(distinct) / 2:
        print("Validation shares its subdirectories with training. If those are patients, the score is inflated.")
        origins = without_subdirectories
        independent = distinct

    remaining = Split(
        classes, independent if filter_labeled else labeled, select_independent(unlabeled, val, origins), val
    )
    if excluded := exclude_examples(labeled + unlabeled, remaining.labeled + remaining.unlabeled):
        print(
            f"Excluding {len(excluded)} duplicates of validation images, or images from their source, from training, "
            f"such as {excluded[0].image}."
        )
    return remaining


def get_class_values(examples: list[Example], classes: Classes) -> set[int]:
    return {value for example in examples for value in classes.get_example_values(example)} & set(classes.values)


def validate_split(config: BaseSettings, split: Split, training_digests: frozenset[int]) -> None:
    classes, labeled, _, val = split
    is_directory = config.dataset not in SOURCES
    if not val:
        condition = f" that {config.weights} was not trained on" if training_digests else ""
        raise UsageError(
            f"{config.dataset} has no labeled image to hold out for validation{condition}. "
            f"Add a val directory or more labels. {GROUPING_HINT}"
        )

    leaked_images = [example.image for example in val if example.digest in training_digests]
    if is_directory and leaked_images:
        raise UsageError(
            f"{config.weights} was trained on {leaked_images[0]}, so the validation score would be inflated. "
            "Validate on other images, or pass that run's labeled.txt to --split."
        )

    training_values = get_class_values(labeled, classes)
    if len(training_values) < 2:
        raise UsageError(
            f"the {len(labeled)} labeled training images contain fewer than two classes. Label more images. "
            + GROUPING_HINT
        )
    if is_directory and not config.split:
        for example in val:
            if missing := classes.get_example_values(example) - training_values - set(classes.ignored_values):
                raise UsageError(
                    f"{example.label} has class {classes.format_value(min(missing))}, but no training mask does. "
                    f"Label training images that contain it. {GROUPING_HINT}"
                )


def order_labeled_examples(config: BaseSettings, split: Split, labeled_list: Path | None) -> list[Example]:
    """Order `split.labeled` so that the examples that --labeled keeps come first."""
    if labeled_list:
        selected = select_examples(split.labeled, labeled_list, STORED_EXAMPLE_DESCRIPTION)
        return selected + exclude_examples(split.labeled, selected)

    labeled, min_count = order_by_class_coverage(split.labeled, split.classes, stratify=not config.segmentation)
    if config.labeled is not None and not config.split and not min_count <= config.labeled <= len(labeled):
        raise UsageError(
            f"--labeled must be from {min_count} (to cover every class) to {len(labeled)}, not {config.labeled}."
        )
    return labeled


def read_split(config: BaseSettings, stored: StoredSplit) -> Split:
    """List the data set, decode every file once, and hold out validation images if it has none."""
    listing, extra_unlabeled = list_examples(config)
    annotated = [example for example in listing.train if example.label is not None]
    val = listing.val
    if not val and stored.validation_list:
        val = select_examples(annotated, stored.validation_list, STORED_EXAMPLE_DESCRIPTION)
    labeled = shuffle_examples(exclude_examples(annotated, val), config.seed)
    val_candidates = [] if val else labeled
    if config.split:
        labeled = select_examples(labeled, stored.labeled_list or Path(config.split), "labeled training image")

    # A named data set keeps its published split, including duplicates.
    is_directory = config.dataset not in SOURCES
    has_user_files = is_directory or bool(config.unlabeled)
    examples = listing.val + (annotated + extra_unlabeled if extra_unlabeled else listing.train)
    inspect_images(examples)
    origins = find_origins(examples, config.group_sources and has_user_files)
    if not stored.classes:  # a resumed run continues as it started
        check_bands(examples)

    val_count = max(1, len(val_candidates) // 5)
    if config.split:
        val_candidates = exclude_examples(val_candidates, labeled)
    if config.split and config.segmentation and not val:  # not stratified, so that the other masks are never opened
        val = hold_out(partial(select_unstratified, val_count, val_candidates, labeled), origins)
        val_candidates = []

    # Only the labels of these examples are read.
    annotated = labeled + exclude_examples(val_candidates, labeled) + val
    inspect_labels(annotated)
    classes = stored.classes or find_classes(config, listing.names, annotated)
    classes = remove_ignored_classes(classes, config.ignore, annotated)
    validate_classes(config, classes, annotated)

    if val_candidates:
        unseen = [example for example in val_candidates if example.digest not in stored.training_digests]
        val = hold_out(partial(select_validation_examples, annotated, unseen, classes), origins)
        labeled = exclude_examples(labeled, val)

    unlabeled = extra_unlabeled or exclude_examples(listing.train, labeled + val)
    split = Split(classes, labeled, unlabeled, sorted(val, key=lambda example: example.name))
    if has_user_files:
        split = remove_validation_sources(split, origins, filter_labeled=is_directory)
        directories = [Path(path) for path in (config.unlabeled, config.dataset) if path and path not in SOURCES]
        layouts.report_unused_images(directories, split.labeled + split.unlabeled + val)

    validate_split(config, split, stored.training_digests)
    labeled = order_labeled_examples(config, split, stored.labeled_list)
    return split._replace(labeled=labeled, unlabeled=[example.without_label() for example in split.unlabeled])
