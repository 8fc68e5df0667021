"""The settings that all scripts share, and their valid ranges."""

import math
import os
from dataclasses import InitVar, dataclass, field, fields
from typing import Any, Literal, get_args, get_origin, get_type_hints

import torch

from .errors import UsageError

MIN_COMPILE_STEPS = 7500  # a shorter run would not recover the compilation time
DEFAULT_SIZE = 640  # the longer side of a segmentation image, unless its objects need more
SCRATCH_BACKBONES = ("convnet13", "resnet8", "resnet8w", "unet")  # these have no pretrained weights

# Settings that describe the machine and do not affect the result.
RUNTIME_SETTINGS = ("resume", "out", "data_dir", "device", "precision", "workers", "eager", "compile")
TASK_SETTINGS = {
    "classification": ("center_crop", "zca", "weak_shift", "shift", "warp", "cutout", "cutout_bars"),
    "segmentation": ("ignore", "size", "tile", "zoom", "rotate", "cutmix", "mix_labeled", "dice_weight"),
}
NOISE_HELP = "in each noisy pass (None: only in a strong view; off or 0: in no view)"


def flag(default: Any, help: str, minimum: float = 0, maximum: float = math.inf) -> Any:
    """A dataclass field with a help text and a valid range. A plain field is a flag too."""
    return field(default=default, metadata={"help": help, "minimum": minimum, "maximum": maximum})


@dataclass
class BaseSettings:
    """A script's Config restates the settings that its paper specifies, and adds its own."""

    inherited: InitVar[dict[str, Any] | None] = None  # not a setting: see recipes.Settings

    dataset: str = flag("cifar10", "a named data set, or the path of a directory")
    data_dir: str = flag("data", "the directory that holds the named data sets")
    labeled: int | None = flag(None, "labeled image count; by default a named data set's usual one, or all", minimum=1)
    split: str = flag("", "a file that lists the labeled images, instead of --labeled")
    unlabeled: str = flag("", "a directory to read the unlabeled images from instead")
    pool: int = flag(0, "maximum unlabeled image count, sampled by --seed; 0 uses all")
    ignore: str = flag("", "a mask value to ignore: an id, or R,G,B")
    black: float = flag(0.0, "the black level of images with more than 8 bits; needs --white", minimum=-math.inf)
    white: float = flag(0.0, "their white level; 0 infers both levels from the data", minimum=-math.inf)
    group_sources: bool = flag(True, "keep near-duplicates and subdirectories on one side of the validation split")
    small: bool = flag(False, "use a recipe for a laptop's CPU; with --weights none, one that trains from scratch")
    supervised: bool = flag(False, "train the baseline, on the labeled images alone")
    seed: int = flag(0, "random seed for the split, initialization, sampling and augmentation", maximum=2**32)

    epochs: int = flag(30, "epoch count; schedules scale with it", minimum=1)
    steps_per_epoch: int = flag(0, "0 is one pass over the unlabeled pool, but at least 100 steps")
    batch_size: int = flag(8, "images from the unlabeled pool per step", minimum=2)
    labeled_ratio: float = flag(1.0, "labeled images added per pool image; 0 puts them in the pool instead")
    lr: float = flag(0.001, "peak learning rate of the backbone")
    head_lr: float = flag(1.0, "learning rate multiplier for the layers after the backbone")
    weight_decay: float = flag(0.0, "weight decay on every parameter")
    dice_weight: float = flag(0.0, "weight of the soft Dice loss that is added to the supervised loss")
    threshold: float = flag(0.95, "confidence threshold for pseudo-labels and for the logged metrics", maximum=1)
    eval_every: int = flag(0, "epochs between evaluations; 0 evaluates about ten times")

    backbone: str = flag("resnet50", f"{', '.join(SCRATCH_BACKBONES)}, a torchvision ResNet, or a timm vit_* name")
    weights: str = flag("imagenet", "imagenet (the backbone's published weights), none, a file or an earlier run")
    frozen: float = flag(0.0, "fraction of a pretrained backbone's blocks to freeze, from the first", maximum=1)
    stem: Literal["auto", "imagenet", "small"] = flag("auto", "the first layers; small keeps the full resolution")
    dropout: float = flag(0.0, "dropout probability", maximum=0.99)

    crop: int = flag(0, "side length of a training image; 0 infers it from the data", maximum=4096)
    size: int = flag(0, "images are first downscaled to this longer side; 0 infers it from the data")
    tile: int | None = flag(None, "train on tiles of this side; 0 is whole images, None tiles only large ones")
    center_crop: bool = flag(False, "resize an image's central square to --crop, instead of the whole image")
    zca: bool = flag(False, "apply ZCA whitening")
    zoom: float = flag(2.0, "the weak view scales by a factor from 1/zoom to zoom", minimum=1)
    rotate: float = flag(0.0, "maximum rotation of the weak view, in degrees", maximum=180)
    mirror: bool | None = flag(None, "flip half of the weak views horizontally; None flips named data sets but MNIST")
    weak_shift: int = flag(0, "maximum translation of the weak view, in pixels")
    shift: int = flag(0, "maximum translation in each noisy pass, in pixels")
    warp: float | None = flag(None, f"strength of a random affine transform {NOISE_HELP}; 1 is strong", maximum=2)
    cutout: float | None = flag(None, f"maximum fraction of the image that Cutout erases {NOISE_HELP}", maximum=0.4)
    cutout_bars: bool = flag(False, "Cutout draws elongated bars of random intensity instead of gray boxes")
    cutmix: float = flag(0.0, "CutMix probability (Dual Teacher: for the labeled images only)", maximum=1)
    mix_labeled: bool = flag(True, "--cutmix also mixes the labeled crops")
    jitter: bool | None = flag(None, f"apply color jitter {NOISE_HELP}")
    hue_jitter: bool | None = flag(None, "color jitter also changes hue and saturation; None is on for named data sets")
    noise: float = flag(0.0, "standard deviation of the Gaussian noise in each noisy pass")

    out: str = flag("", "the output directory; by default a new one under runs/")
    resume: str = flag("", "the output directory of a run to continue; needs no other flag")
    device: str = flag("cuda" if torch.cuda.is_available() else "cpu", "cuda, cuda:1, cpu or mps")
    precision: Literal["auto", "fp32", "bf16", "fp16"] = flag("auto", "auto is 16 bits where the device supports it")
    workers: int = flag(min(8, (os.cpu_count() or 1) - 1), "image decoding threads; 0 decodes in the main thread")
    compile: Literal["auto", "on", "off"] = flag("auto", f"auto compiles CUDA runs of {MIN_COMPILE_STEPS}+ steps")
    eager: bool = flag(False, "disable torch.compile and the CUDA graph, so that print and breakpoint work in a step")

    segmentation = False  # not a setting: it follows from `dataset`

    @property
    def task(self) -> str:
        return "segmentation" if self.segmentation else "classification"

    @property
    def metric(self) -> str:
        return "miou" if self.segmentation else "error"

    @property
    def transformer(self) -> bool:
        return is_transformer(self.backbone)

    def set_inferred(self, **values: Any) -> None:
        """Replace automatic values (0, None, "auto") with the ones inferred from the data or the machine."""
        vars(self).update(values)
        if inherited := vars(self).get("inherited"):
            inherited.update({name: value for name, value in values.items() if name in inherited})


def is_transformer(backbone: str) -> bool:
    return backbone.startswith("vit_")


def format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def get_field_metadata(config_class: type, name: str) -> dict[str, Any]:
    """A setting's help text and range. A plain field inherits those of the field that it overrides."""
    for base in config_class.__mro__:
        setting = vars(base).get("__dataclass_fields__", {}).get(name)
        if setting and setting.metadata:
            return dict(setting.metadata)
    return {"help": "", "minimum": -math.inf, "maximum": math.inf}


def get_hyperparameters(config: BaseSettings) -> dict[str, Any]:
    """The non-empty settings that affect the result: neither runtime settings nor those of the other task."""
    other_task = "classification" if config.segmentation else "segmentation"
    excluded = RUNTIME_SETTINGS + TASK_SETTINGS[other_task]
    values = {setting.name: getattr(config, setting.name) for setting in fields(config)}
    return {name: value for name, value in values.items() if name not in excluded and value not in ("", None)}


def validate_range(config: BaseSettings, name: str) -> None:
    value = getattr(config, name)
    metadata = get_field_metadata(type(config), name)
    minimum = metadata["minimum"]
    maximum = metadata["maximum"]
    if not isinstance(value, int | float) or (math.isfinite(value) and minimum <= value <= maximum):
        return

    if maximum < math.inf:
        expected = f"from {minimum} to {maximum}"
    elif minimum > -math.inf:
        expected = f"{minimum} or more"
    else:
        expected = "a finite number"
    raise UsageError(f"{format_flag(name)} must be {expected}, not {value}.")


def validate_settings(config: BaseSettings) -> None:
    """Raise UsageError for what is invalid whatever the data."""
    annotations = get_type_hints(type(config))
    for setting in fields(config):
        validate_range(config, setting.name)
        value = getattr(config, setting.name)
        choices = get_args(annotations[setting.name])
        if get_origin(annotations[setting.name]) is Literal and value not in choices:
            expected = ", ".join(map(str, choices))
            raise UsageError(f"{format_flag(setting.name)} must be one of {expected}, not {value}.")

    for name in ("crop", "size", "tile"):
        if 0 < (getattr(config, name) or 0) < 16:
            raise UsageError(f"--{name} must be 16 or more, not {getattr(config, name)}.")
    if (config.white or config.black) and config.white <= config.black:
        raise UsageError("--white must be given with --black, and be above it.")
    if config.zca and (config.segmentation or not 0 < config.crop <= 48):
        raise UsageError("ZCA whitening is for classification with --crop 48 or less. Add --no-zca.")
    if config.backbone == "convnet13" and config.segmentation:
        raise UsageError("--backbone convnet13 is for classification. Use unet, a ResNet or a timm vit_* name.")
    if config.backbone == "unet" and not config.segmentation:
        raise UsageError("--backbone unet is for segmentation. Use convnet13, a ResNet or a timm vit_* name.")
