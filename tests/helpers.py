"""Tiny data sets and tiny runs of the real scripts."""

import contextlib
import importlib
import inspect
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image

import common
import dual_teacher
import mean_teacher
import pi_model
import temporal_ensembling
from plumbing.training.checkpoints import load_checkpoint

ROOT = Path(__file__).parents[1]
SCRIPTS = [pi_model, temporal_ensembling, mean_teacher, dual_teacher]
TINY_FLAGS = "--backbone resnet8 --crop 32 --epochs 2 --steps-per-epoch 3 --batch-size 4"
TINY_FLAGS += " --device cpu --workers 0 --precision fp32"

parametrize_scripts = pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.__name__)
parametrize_tasks = pytest.mark.parametrize("dataset", ["shapes-cls", "shapes-seg"])


def build_argv(dataset, *flags):
    """The command line of a tiny run. A str in `flags` is split at spaces; a Path or a number is one argument."""
    arguments = [argument for flag in flags for argument in (flag.split() if isinstance(flag, str) else [str(flag)])]
    return ["--dataset", str(dataset), *TINY_FLAGS.split(), *arguments]


def parse_config(script, dataset, *flags):
    return common.read_flags(script.Config, script.RECIPES, build_argv(dataset, *flags))


def load_data(dataset, *flags, script=dual_teacher):
    return common.load_data(parse_config(script, dataset, *flags))


def train_script(script, dataset, *flags):
    """Train, and return the Run, which holds the networks."""
    with record_calls(common, "Run") as calls:
        script.train(parse_config(script, dataset, *flags))
    return calls[0].result


def resume_run(script, directory, *flags):
    argv = ["--resume", *map(str, [directory, *flags])]
    return script.train(common.read_flags(script.Config, script.RECIPES, argv))


def interrupt_training(script, dataset, *flags, step):
    """Train, and raise KeyboardInterrupt after `step` steps."""
    log_step = common.Run.log_step

    def log_or_interrupt(run, values):
        if run.step == step:
            raise KeyboardInterrupt
        log_step(run, values)

    with mock.patch.object(common.Run, "log_step", log_or_interrupt), pytest.raises(KeyboardInterrupt):
        train_script(script, dataset, *flags)


def get_names(examples):
    return {example.name for example in examples}


@contextlib.contextmanager
def record_calls(owner, name):
    """Record each call of `owner.name`: its arguments by parameter name, and its return value as `result`."""
    calls = []
    original = getattr(owner, name)

    def spy(*args, **kwargs):
        arguments = inspect.signature(original).bind(*args, **kwargs)
        arguments.apply_defaults()
        calls.append(SimpleNamespace(**arguments.arguments, result=original(*args, **kwargs)))
        return calls[-1].result

    with mock.patch.object(owner, name, spy):
        yield calls


def raises_usage_error(pattern):
    return pytest.raises(common.UsageError, match=pattern)


def flatten_parameters(network):
    return torch.cat([parameter.detach().flatten() for parameter in network.parameters()])


def assert_same_checkpoint(actual_directory, expected_directory):
    actual = load_checkpoint(Path(actual_directory))
    expected = load_checkpoint(Path(expected_directory))
    for checkpoint in (actual, expected):
        checkpoint["optimizer"] = checkpoint["optimizer"]["state"]
        checkpoint["log"] = [{**row, "train_seconds": 0} for row in checkpoint["log"]]
        for name in ("config", "classes", "seconds", "report", "task", "own_network", "fingerprint", "sources"):
            del checkpoint[name]
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def start_python(*arguments, **options):
    """A Python subprocess that can import the project, with stderr merged into its stdout pipe."""
    env = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": str(torch.get_num_threads())}
    pipes = dict(stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    return subprocess.Popen([sys.executable, *map(str, arguments)], env=env, **pipes, **options)


def save_image(pixels, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
    image.save(path, **options)


def create_random_image(seed, height=40, width=56):
    return np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8)


def create_striped_mask(seed, class_count=3, height=40, width=56):
    """A mask that contains every class."""
    return np.roll(np.arange(width) * class_count // width, seed * 4)[None].repeat(height, 0).astype(np.uint8)


def create_palette_mask(class_ids, palette=None):
    mask = Image.fromarray(class_ids.astype(np.uint8))
    mask.putpalette(palette or [(7 * index * index + 50) % 256 for index in range(768)])
    return mask


def create_segmentation_directory(
    root, encode_mask=lambda mask: mask, class_count=3, splits=(("train", 6), ("val", 2))
):
    """`encode_mask` converts an array of class indices to the image that is saved."""
    for split_index, (split, image_count) in enumerate(splits):
        for index in range(image_count):
            name = f"{split}{index}.png"
            save_image(create_random_image(100 * split_index + index), root / split / "images" / name)
            save_image(encode_mask(create_striped_mask(index, class_count)), root / split / "masks" / name)
    return root


def create_classification_directory(root, class_names=("cat", "dog"), splits=(("train", 5), ("val", 2))):
    for split_index, (split, image_count) in enumerate(splits):
        for class_index, class_name in enumerate(class_names):
            for index in range(image_count):
                image = create_random_image([split_index, class_index, index], 40 + index)
                save_image(image, root / split / class_name / f"{index}.png")
    return root


def create_voc_directory(root, train_count=12, val_count=3, unlabeled_count=6):
    voc = root / "VOCdevkit/VOC2012"
    annotated_count = train_count + val_count
    names = [f"2007_{index:06}" for index in range(annotated_count + unlabeled_count)]
    for index, name in enumerate(names):
        save_image(create_random_image(index), voc / "JPEGImages" / f"{name}.jpg")
        if index < annotated_count:
            mask = np.array([0, 1 + index % 4, 255])[create_striped_mask(index)]
            save_image(create_palette_mask(mask), voc / "SegmentationClass" / f"{name}.png")

    image_sets = {
        "Segmentation/train": names[:train_count],
        "Segmentation/val": names[train_count:annotated_count],
        "Main/trainval": names[2:],
    }
    for name, image_ids in image_sets.items():
        path = voc / "ImageSets" / f"{name}.txt"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("\n".join(image_ids))
    return voc


def get_training_batch(data):
    """All training images and labels in one Batch, as a training step would receive them."""
    return data.store.get_first(data.image_count)


def import_fork(script, replacements, name="fork"):
    """Import a copy of `script`, written to the working directory with each key of `replacements` replaced once."""
    source = Path(script.__file__).read_text("utf-8")
    for old, new in replacements.items():
        assert old in source, old
        source = source.replace(old, new, 1)
    Path(f"{name}.py").write_text(source, "utf-8")
    sys.modules.pop(name, None)
    importlib.invalidate_caches()
    return importlib.import_module(name)
