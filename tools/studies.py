"""The papers' experiments, for tools.ablate. A command is a script's name, then flags and --change options."""

from collections.abc import Iterable
from typing import NamedTuple

PI, TE, MT, DT = "pi_model", "temporal_ensembling", "mean_teacher", "dual_teacher"
METHODS = {"Pi model": PI, "Temporal Ensembling": TE, "Mean Teacher": MT, "Dual Teacher": DT}
Commands = dict[tuple[str, str], str]  # (series, setting) -> command


class Study(NamedTuple):
    title: str
    axis: str  # the label of the x-axis, on which the settings lie
    commands: Commands
    figure: str = "score"  # or "seconds", "curves" or "distance"
    add_baseline: bool = True  # also train --supervised
    default_flags: str = ""  # for every run; the user's flags override them
    task: str = ""  # set by get_studies; empty if the commands select their own data
    published: Iterable[float] = ()  # the paper's score for each command


def sweep_values(series: dict[str, str], flags: str, values: Iterable[object]) -> Commands:
    return {(name, str(value)): f"{base} {flags.format(value)}" for value in values for name, base in series.items()}


def list_settings(series: str, script: str, settings: dict[str, str]) -> Commands:
    return {(series, name): f"{script} {flags}" for name, flags in settings.items()}


def get_classification_studies(full: bool) -> dict[str, Study]:
    """From the papers of Laine & Aila and of Tarvainen & Valpola."""
    mean_teacher = {"Mean Teacher": MT}
    label_counts = [1000, 2000, 4000] if full else [30, 100]
    labels = sweep_values(METHODS | {"supervised": f"{MT} --supervised"}, "--labeled {}", label_counts)
    curves = sweep_values({"Pi model": PI} | mean_teacher, "--labeled {}", label_counts[1:])
    weight = sweep_values(mean_teacher, "--weight {}", [3, 30, 100, 300, 3000] if full else [6, 60, 600])
    alpha = list_settings("Mean Teacher", MT, {"0": "--alpha 0", "default": "", "0.9999": "--alpha 0.9999"})
    loss = list_settings("Mean Teacher", MT, {"0": "", "1": "--change loss_family=1"})
    noise = {("both networks", "nothing"): MT}
    for network in ("student", "teacher"):
        noise |= sweep_values({network: MT}, f"--change without={network}-{{}}", ["augmentation", "noise", "dropout"])

    return {
        "labels": Study("Score against the number of labels", "labeled images", labels, add_baseline=False),
        "time": Study("Training time", "method", {("", name): script for name, script in METHODS.items()}, "seconds"),
        "curves": Study("Teacher, student and Pi model", "labeled images", curves, "curves"),
        "noise": Study("Mean Teacher with one kind of noise removed from one network", "removed", noise),
        "weight": Study("Consistency weight", "--weight", weight),
        "alpha": Study("EMA decay of the teacher", "alpha", alpha),
        "heads": Study("Two output heads", "coupling", sweep_values(mean_teacher, "--change two_heads={}", [0.001, 1])),
        "loss": Study("Consistency losses from MSE to KL", "tau (0 is MSE, 1 is KL)", loss),
    }


def get_segmentation_studies(full: bool) -> dict[str, Study]:
    """From the Dual Teacher paper."""
    distance = sweep_values({"Dual Teacher": DT}, "--change distance --teachers {}", [1, 2])
    mixes = {"1 augmentation": f"{DT} --mixes cutmix", "2 augmentations": DT}
    teachers = sweep_values(mixes, "--teachers {}", [1, 2, 3] if full else [1, 2])
    averaging = list_settings("Dual Teacher", DT, {"switched": "", "averaged": "--change average_teachers"})
    drop_rates = {"linear": "", "uniform": "--change uniform_drop", "no such loss": "--consistency-weight 0"}
    backbones = {
        "ResNet": "" if full else "--backbone resnet18 --lr 0.0003 --head-lr 10",
        "ViT-S": "--backbone vit_small_patch14_dinov2",
    }
    backbone = list_settings("Dual Teacher", DT, backbones)
    backbone |= list_settings("supervised", f"{DT} --supervised", backbones)
    short_run = "" if full else "--weights imagenet --crop 56 --epochs 4 --steps-per-epoch 25"
    domain = {
        ("supervised", "none"): f"{DT} --change other_domain=all --supervised",
        ("Dual Teacher", "target domain"): f"{DT} --change other_domain=labeled",
    }

    return {
        "distance": Study("Distance between teacher and student", "teachers", distance, "distance"),
        "teachers": Study("Teacher count by augmentation count", "teachers", teachers),
        "averaging": Study("Switching against averaging", "teachers", averaging),
        "depth": Study("Implicit consistency", "drop rates", list_settings("Dual Teacher", DT, drop_rates)),
        "backbone": Study("CNN against transformer", "backbone", backbone, add_baseline=False, default_flags=short_run),
        "domain": Study("Labels from another domain", "unlabeled images", domain, add_baseline=False),
    }


def get_headline_study() -> Study:
    rows = [
        ("Pi model", "CIFAR-10, 4,000", PI, 12.36),
        ("Temporal Ensembling", "CIFAR-10, 4,000", TE, 12.16),
        ("Mean Teacher", "CIFAR-10, 4,000", MT, 12.31),
        ("supervised", "CIFAR-10, 4,000", f"{MT} --supervised", 20.66),
        ("Dual Teacher", "VOC, 1,464", DT, 78.2),
        ("supervised", "VOC, 1,464", f"{DT} --supervised", 72.9),
        ("Dual Teacher", "VOC, 183", f"{DT} --labeled 183", 74.5),
        ("supervised", "VOC, 183", f"{DT} --labeled 183 --supervised", 52.3),
    ]
    commands = {(series, setting): command for series, setting, command, _ in rows}
    title = "The papers' headline results (needs a GPU)"
    return Study(title, "data and labels", commands, add_baseline=False, published=[score for *_, score in rows])


def get_studies(full: bool) -> dict[str, Study]:
    """At full size on CIFAR-10 and VOC, or small on MNIST and the shapes. "papers" is always at full size."""
    studies = {name: study._replace(task="classification") for name, study in get_classification_studies(full).items()}
    studies |= {name: study._replace(task="segmentation") for name, study in get_segmentation_studies(full).items()}
    return studies | {"papers": get_headline_study()}
