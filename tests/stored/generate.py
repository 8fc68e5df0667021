"""Write runs.tar.xz with the old releases' own code.

    python tests/stored/generate.py CHECKOUT_OF_0.1.0 CHECKOUT_OF_0.2.0    # commits 638ebda and f1b83e3

Each run is interrupted after the first of its two epochs. FORMAT/NAME/ has the files that the release wrote, and
FORMAT/NAME.expected/ has its validation images' names and its predictions. Format 2 trains a TinyNetwork. Format 1
had no custom networks, so its checkpoint is stored as template.pt, with meta tensors that fill_checkpoint replaces.
"""

import functools
import importlib
import os
import subprocess
import sys
import tarfile
import tempfile
from contextlib import suppress
from pathlib import Path
from unittest import mock

import inputs
import torch
from torch.utils._pytree import tree_map_only

SHARED_FLAGS = "--dataset segmentation --backbone resnet8 --weights none --crop 16 --batch-size 4 --seed 3"
SHARED_FLAGS += " --epochs 2 --steps-per-epoch 2 --device cpu --workers 0 --precision fp32"
RUNS = {
    "format-1": {
        "dual_labeled": "dual_teacher --labeled 4",
        "dual_split": "dual_teacher --split split.txt",
        "dual_supervised": "dual_teacher --labeled 4 --supervised",
        "dual_changed": "dual_teacher --labeled 4 --change mix_half",
        "mean_labeled": "mean_teacher --labeled 4",
        "mean_split": "mean_teacher --split split.txt",
        "mean_supervised": "mean_teacher --labeled 4 --supervised",
        "temporal_classification": "temporal_ensembling --labeled 4 --dataset classification",
    },
    "format-2": {
        "dual_labeled": "dual_teacher --labeled 4 --fresh 7 --hole 0.125 --bars",
        "dual_supervised": "dual_teacher --labeled 4 --supervised",
        "dual_aligned": "dual_teacher --labeled 4 --align 2",
        "dual_changed": "dual_teacher --labeled 4 --change uniform_drop",
        "mean_split": "mean_teacher --split split.txt",
        "mean_supervised": "mean_teacher --labeled 4 --supervised",
    },
}


def train_first_epoch(directory, arguments):
    """Return the old release's Run."""
    common = importlib.import_module("common")
    log_step = common.Run.log
    runs = []

    def log_or_interrupt(run, values):
        if run.step == 2:
            runs.append(run)
            raise KeyboardInterrupt
        log_step(run, values)

    script, *flags = arguments.split()
    with mock.patch.object(common.Run, "log", log_or_interrupt), suppress(KeyboardInterrupt):
        importlib.import_module("tools.variant").main([script, *SHARED_FLAGS.split(), *flags, "--out", str(directory)])
    return runs[0]


def write_runs(format_name):
    """Runs in a subprocess that imports the old release."""
    common = importlib.import_module("common")
    predict_flags = ["inputs", "--device", "cpu"]
    if format_name == "format-2":
        common.build_network = functools.partial(common.build_network, own=inputs.TinyNetwork)
        predict_flags += ["--network", f"{inputs.__file__}:TinyNetwork"]

    for name, arguments in RUNS[format_name].items():
        directory = Path(format_name, name)
        run = train_first_epoch(directory, arguments)
        if format_name == "format-1":
            run.writing.result()
            checkpoint = torch.load(directory / "checkpoint.pt")
            template = tree_map_only(
                torch.Tensor, lambda tensor: tensor.to("meta") if tensor.dim() else tensor, checkpoint
            )
            torch.save(template | {"normalize": checkpoint["normalize"]}, directory / "template.pt")
            inputs.fill_checkpoint(directory / "template.pt", directory / "checkpoint.pt")

        expected = directory.with_suffix(".expected")
        importlib.import_module("tools.predict").main([str(directory), *predict_flags, "--out", str(expected)])
        (expected / "validation.txt").write_text("".join(f"{example.name}\n" for example in run.data.val))


def filter_member(member):
    path = Path(member.name)
    is_filled = path.name == "checkpoint.pt" and path.parts[0] == "format-1"
    if is_filled or path.name in (".lock", "samples.png", "step.png"):
        return None
    return member.replace(mtime=0, uid=0, gid=0, uname="", gname="", deep=False)


def write_archive(checkouts):
    with tempfile.TemporaryDirectory() as directory:
        inputs.create_datasets(Path(directory))
        Path(directory, "split.txt").write_text("image1\nimage6\nimage12\n")
        for format_name, checkout in zip(RUNS, checkouts, strict=True):
            env = os.environ | {"PYTHONPATH": os.path.abspath(checkout)}
            subprocess.run([sys.executable, "-B", __file__, format_name], cwd=directory, env=env, check=True)

        with tarfile.open(Path(__file__).with_name("runs.tar.xz"), "w:xz", preset=9) as archive:
            for format_name in RUNS:
                archive.add(Path(directory, format_name), format_name, filter=filter_member)


if __name__ == "__main__":
    if sys.argv[1] in RUNS:
        write_runs(sys.argv[1])
    else:
        write_archive(sys.argv[1:])
