"""Converting runs that earlier releases stored to the current format."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..config import format_flag
from ..data.classes import Classes
from ..data.examples import Example, inspect_files
from ..data.sampling import order_by_class_coverage
from ..errors import UsageError

FORMAT_VERSION = 5  # of config.json and checkpoint.pt
RENAMED_SETTINGS = {"fresh": "ema_warmup", "hole": "cutout", "bars": "cutout_bars"}
REMOVED_SETTINGS = ("ground", "changes", "align", "balance", "one_pass")

# Settings that a run before format 4 may lack, with the values that match its behavior.
ADDED_SETTINGS = dict(
    pool=0, small=False, frozen=0.0, black=0.0, weight_decay=0.0, dice_weight=0.0,
    mirror=True, rotate=0.0, warp=0.0, cutout=0.0, cutout_bars=False, cutmix=0.0,
    tile=0, center_crop=True, hue_jitter=True, group_sources=False,
)  # fmt: skip
ADDED_DUAL_TEACHER_SETTINGS = dict(ema_warmup=0, mix_chance=1.0, ramp_up=0.0, clean_statistics=False)


def migrate_run(stored: dict[str, Any], path: Path) -> dict[str, Any]:
    """`stored` is a checkpoint, or only its "format" and "config" entries. The result's "format" is unchanged."""
    if stored["format"] not in range(1, FORMAT_VERSION + 1):
        raise UsageError(
            f"{path} has format {stored['format']}, and this version reads up to {FORMAT_VERSION}. Update the code."
        )
    settings = stored["config"]
    if stored["format"] < 4:
        settings = migrate_to_format_4(settings)
    if stored["format"] < 5:
        settings = settings | {"mix_labeled": True}
    return stored | {"config": settings}


def migrate_to_format_4(old: dict[str, Any]) -> dict[str, Any]:
    settings: dict[str, Any] = ADDED_SETTINGS | (ADDED_DUAL_TEACHER_SETTINGS if "teachers" in old else {})
    if "ramp_down" in old:  # one of the three consistency methods
        settings |= dict(sum_classes=False, clean_targets=False)
    settings["stem"] = "small" if old["crop"] < 64 and old["weights"] != "imagenet" else "imagenet"
    settings |= {RENAMED_SETTINGS.get(name, name): value for name, value in old.items() if name not in REMOVED_SETTINGS}
    for name in ("jitter", "warp", "cutout"):  # before format 4, turning one off left it on in the strong view
        settings[name] = settings[name] or None

    # Each "--change NAME=VALUE" is now a setting of the patched script, so the plain script rejects it by name.
    for change in old.get("changes", "").split():
        name, _, value = change.partition("=")
        settings[name] = float(value) if value.replace(".", "", 1).isdigit() else value or True
    return settings


def migrate_ensemble_buffer(buffer: torch.Tensor, stored: torch.Tensor) -> None:
    """A run that started before format 5 has fp16 maps with a side of at most 32. Resize `buffer` to keep that side."""
    if stored.dim() == 4 and stored.dtype == torch.float16 and stored.shape[2] == stored.shape[3] <= 32:
        buffer.resize_(buffer.shape[:2] + stored.shape[2:])


def check_resumable(stored: dict[str, Any], flags: dict[str, Any], directory: Path) -> None:
    """Never continue a run with another algorithm than it started with, without saying so."""
    settings = stored["config"]
    if stored["format"] == 1 and settings["compile"] == "off" and "compile" not in flags:  # --change implied it
        raise UsageError(
            f"{directory} may have been started with --change (such as mix_half), which release 0.1.0 did not record. "
            "If so, finish it with that release. If not, add --compile off."
        )
    for name in ("align", "balance", "one_pass"):
        if stored["format"] < 3 and settings.get(name) and not settings["supervised"]:
            print(f"{directory} used {format_flag(name)}, which no longer exists. It continues without it.")


def recover_holdout(checkpoint: dict[str, Any], train: list[Example], labeled_names: set[str]) -> list[Example]:
    """Format 1 did not store which images it held out for validation. They follow from its seed."""
    order = np.random.default_rng(checkpoint["config"]["seed"]).permutation(len(train))
    annotated = [train[index] for index in order if train[index].label is not None]
    holdout_count = max(1, len(annotated) // 5)
    if checkpoint["config"]["split"]:
        return [example for example in annotated if example.name not in labeled_names][:holdout_count]

    inspect_files(annotated)
    classes = Classes.from_dict(checkpoint["classes"])
    annotated, required_count = order_by_class_coverage(annotated, classes, checkpoint["task"] == "classification")
    return annotated[max(required_count, len(annotated) - holdout_count) :]
