"""From the command line, and the run that it resumes or initializes from, to a Config."""

import argparse
import os
import sys
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from types import UnionType
from typing import Any, Literal, NoReturn, Union, get_args, get_origin, get_type_hints

from .config import (
    RUNTIME_SETTINGS,
    SCRATCH_BACKBONES,
    TASK_SETTINGS,
    BaseSettings,
    format_flag,
    get_field_metadata,
    validate_settings,
)
from .data.datasets import SOURCES
from .errors import UsageError
from .recipes import Recipes, Settings, get_class_defaults
from .training.checkpoints import load_checkpoint
from .training.output_directory import read_config
from .training.precision import adapt_stored_precision

PATH_SETTINGS = ("dataset", "data_dir", "split", "unlabeled", "weights", "out", "resume")
RELOCATABLE_SETTINGS = ("dataset", "unlabeled", "data_dir")  # --resume accepts a new path, and verifies its content
METHOD_GROUP = "this method"  # every setting that no other group lists
FLAG_GROUPS: dict[str, Sequence[str]] = {
    "start here": ("dataset", "labeled", "supervised", "small", "epochs", "batch_size", "lr", "seed", "out", "resume"),
    METHOD_GROUP: (),
    "data": ("data_dir", "split", "unlabeled", "pool", "group_sources", "black", "white"),
    "network": ("backbone", "weights", "stem", "frozen", "dropout"),
    "optimization": ("steps_per_epoch", "labeled_ratio", "head_lr", "weight_decay", "threshold", "eval_every"),
    "augmentation": ("crop", "mirror", "jitter", "hue_jitter", "noise"),
    "segmentation only": TASK_SETTINGS["segmentation"],
    "classification only": TASK_SETTINGS["classification"],
    "runtime": ("device", "precision", "workers", "compile", "eager"),
}


class FlagParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See --help.")


def get_argparse_options(annotation: Any) -> dict[str, Any]:
    """The arguments of add_argument for a field of that type."""
    origin = get_origin(annotation)
    arguments = get_args(annotation)
    if origin in (Union, UnionType):  # X | None
        return get_argparse_options(next(member for member in arguments if member is not type(None)))
    if origin is Literal:
        return {"type": type(arguments[0]), "choices": arguments}
    if (origin or annotation) in (tuple, list):
        return {"type": arguments[0] if arguments else str, "nargs": "+"}
    if annotation is bool:
        return {"action": argparse.BooleanOptionalAction}
    return {"type": annotation if annotation in (int, float) else str}


def create_parser(config_class: type[Settings], defaults: Settings | None = None) -> FlagParser:
    """A flag for each field. `defaults` has the values that the help texts show."""
    parser = FlagParser(
        usage="%(prog)s [flags]",
        description=getattr(sys.modules.get(config_class.__module__), "__doc__", None),
        add_help=False,
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,
    )
    parser.add_argument("-h", "--help", action="store_true", help="show the values that the other flags result in")

    annotations = get_type_hints(config_class)
    grouped = {name for names in FLAG_GROUPS.values() for name in names}
    method_names = [setting.name for setting in fields(config_class) if setting.name not in grouped]
    for title, names in (FLAG_GROUPS | {METHOD_GROUP: method_names}).items():
        group = parser.add_argument_group(title)
        for name in names:
            text = f"{get_field_metadata(config_class, name)['help']} (default: {getattr(defaults, name, None)!r})"
            options = get_argparse_options(annotations[name])
            group.add_argument(format_flag(name), help=text.replace("%", "%%"), **options)
    return parser


def is_path(name: str, value: str) -> bool:
    is_keyword = (name == "dataset" and value in SOURCES) or (name == "weights" and value in ("imagenet", "none"))
    return name in PATH_SETTINGS and bool(value) and not is_keyword


def relocate_data(stored: dict[str, Any], directory: Path) -> dict[str, str]:
    """New paths for data that was moved together with the run."""
    paths = {}
    for name in RELOCATABLE_SETTINGS:
        if stored["out"] and is_path(name, stored[name]) and not os.path.exists(stored[name]):
            path = os.path.abspath(directory / os.path.relpath(stored[name], stored["out"]))
            if os.path.exists(path):
                paths[name] = path
    return paths


def get_resume_flags(config_class: type[Settings], flags: dict[str, Any]) -> dict[str, Any]:
    """The stored settings of the run to resume. Runtime settings may change; hyperparameters may not."""
    directory = Path(flags["resume"])
    stored = read_config(directory, resume_flags=flags)
    if unknown := stored.keys() - {setting.name for setting in fields(config_class)}:
        raise UsageError(
            f"{directory} has settings that this script lacks ({', '.join(sorted(unknown))}). "
            "Resume it with the script or the variant that started it."
        )
    # A setting that the script gained after the run started takes its default in Config, not its value in a recipe.
    stored = get_class_defaults(config_class) | stored
    if Path(flags.get("out") or directory).resolve() != directory.resolve():
        raise UsageError(
            f"--resume continues the run in {directory}, not in --out {flags['out']}. "
            "Drop --out, or copy the run there and resume the copy."
        )
    for name, value in flags.items():
        if name not in RUNTIME_SETTINGS + RELOCATABLE_SETTINGS and value != stored.get(name):
            raise UsageError(f"--resume keeps the run's settings, so drop {format_flag(name)} or start a new run.")

    stored |= relocate_data(stored, directory)
    if "dataset" not in flags and is_path("dataset", stored["dataset"]) and not os.path.exists(stored["dataset"]):
        raise UsageError(f"{stored['dataset']} does not exist. If it has moved, add --dataset with its new path.")

    # On another device type, that machine's defaults apply.
    device = flags.get("device", stored["device"] if BaseSettings.device != "cpu" else "cpu")
    stored["precision"] = adapt_stored_precision(stored, device)
    if device != stored["device"]:
        stored |= {"device": device, "workers": BaseSettings.workers}
    return stored | flags | {"out": str(directory)}


def get_network_flags(weights: Path) -> dict[str, Any]:
    """The settings that define the network of a run given as --weights."""
    checkpoint = load_checkpoint(weights)
    if "format" not in checkpoint:
        return {}
    names = ["backbone", "stem", "zca"]
    if checkpoint["config"]["zca"]:
        names.append("crop")
    return {name: checkpoint["config"][name] for name in names}


def read_flags[Config: Settings](
    config_class: type[Config], recipes: Recipes, argv: Sequence[str] | None = None
) -> Config:
    """A validated Config, from the command line unless `argv` is given."""
    flags = vars(create_parser(config_class).parse_args(argv))
    show_help = flags.pop("help", False)
    if "labeled" in flags and "split" in flags:
        raise UsageError("--labeled and --split both select the labeled images. Give one of them.")
    if flags.get("weights") == "imagenet" and flags.get("backbone") in SCRATCH_BACKBONES:
        raise UsageError(f"--backbone {flags['backbone']} has no ImageNet weights. Give --weights none.")
    for name, value in flags.items():
        if is_path(name, value):
            flags[name] = os.path.abspath(os.path.expanduser(value))  # so that --resume works from any directory

    if flags.get("resume"):
        flags = get_resume_flags(config_class, flags)
    elif is_path("weights", flags.get("weights", "")):
        flags = get_network_flags(Path(flags["weights"])) | flags

    config = config_class(recipes=recipes, **flags)
    if show_help:
        create_parser(config_class, config).print_help()
        sys.exit()
    validate_settings(config)
    return config
