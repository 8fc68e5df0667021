"""The page "Forking" and the notebook, executed as written except for the length of the runs."""

import importlib
import json
import re
import runpy
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import common
from plumbing.training.checkpoints import load_checkpoint
from tools import predict

from .helpers import (
    ROOT,
    assert_same_checkpoint,
    create_random_image,
    create_segmentation_directory,
    import_fork,
    interrupt_training,
    parametrize_scripts,
    raises_usage_error,
    resume_run,
    save_image,
    train_script,
)

PAGE = (ROOT / "docs/forking.md").read_text("utf-8")
SHORT_RUN_FLAGS = ["--epochs", "2", "--steps-per-epoch", "2"]


def extract_code_blocks(language, *headings):
    sections = [re.search(rf"## {heading}.*?(?=\n## |\Z)", PAGE, re.S)[0] for heading in headings]
    return re.findall(rf"```{language}\n(.*?)```", "".join(sections), re.S)


def write_files(*headings):
    """Save the sections' Python files and apply their diffs. Returns the last fork."""
    for code in extract_code_blocks("python", *headings):
        Path(code.split()[1]).write_text(code)
    fork = None
    for diff in extract_code_blocks("diff", *headings):
        (_, original), (_, name), *_ = (line.split() for line in diff.splitlines()[:2])
        hunks = [hunk.splitlines(True) for hunk in diff.split("\n", 2)[2].split("@@\n")]
        edits = dict(["".join(x[1:] for x in hunk if x[0] != sign) for sign in "+-"] for hunk in hunks)
        fork = import_fork(importlib.import_module(Path(original).stem), edits, Path(name).stem)
    return fork


def run_commands(monkeypatch, *headings):
    for line in "".join(extract_code_blocks("sh", *headings)).splitlines():
        _, *arguments = shlex.split(line)
        arguments += SHORT_RUN_FLAGS if "--dataset" in arguments else []
        if arguments[0] == "-m":
            importlib.import_module(arguments[1]).main(arguments[2:])
        else:
            monkeypatch.setattr(sys, "argv", arguments)
            script = Path(arguments[0])
            runpy.run_path(str(script if script.exists() else ROOT / script), run_name="__main__")


def test_a_new_loss_saves_and_resumes_its_state(monkeypatch):
    fork = write_files("A new loss")
    run_commands(monkeypatch, "A new loss")
    assert (load_checkpoint(Path("runs/even"))["running_mean"] < 1).all()

    train_script(fork, "shapes-seg", "--out complete")
    interrupt_training(fork, "shapes-seg", "--out resumed", step=4)
    resume_run(fork, "resumed")
    assert_same_checkpoint("complete", "resumed")


def test_a_new_network_trains_and_predicts(monkeypatch):
    write_files("A new network")
    save_image(create_random_image(0, 45, 67), Path("docs/figures/samples.png"))
    run_commands(monkeypatch, "A new network")
    assert Path("predictions/samples.png").exists()

    del sys.modules["unet"]
    with raises_usage_error("your own UNet.*--network FILE.py:UNet"):
        predict.main(["runs/unet", "docs", "--out", "other"])
    assert "unet" not in sys.modules


@parametrize_scripts
def test_a_plain_module_trains_resumes_and_predicts_in_every_script(script, tmp_path, capsys):
    write_files("A new network")
    fork = import_fork(
        script, {"import common\n": "import common\nimport unet\n", "(config, data)": "(config, data, unet.UNet)"}
    )
    directory = create_segmentation_directory(tmp_path / "d")  # 40 x 56: no multiple of 16
    complete = train_script(fork, directory, "--labeled 2 --out complete")
    interrupt_training(fork, directory, "--labeled 2 --out resumed", step=4)
    resume_run(fork, "resumed")
    assert_same_checkpoint("complete", "resumed")

    predict.main(["resumed", str(directory / "val"), "--network", "unet.py:UNet", "--device", "cpu"])
    assert f"miou {complete.result['score']:.2f} on 2 images" in capsys.readouterr().out


@parametrize_scripts
def test_a_plain_classifier_trains(script):
    layers = "lambda n: torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 32 * 32, {}))"
    run = train_script(import_fork(script, {"(config, data)": f"(config, data, {layers.format('n')})"}), "shapes-cls")
    assert run.state["student"](torch.rand(2, 3, 32, 32)).shape == (2, 4)
    with raises_usage_error(r"must return logits of shape \[B, 4\]"):
        train_script(import_fork(script, {"(config, data)": f"(config, data, {layers.format(3)})"}), "shapes-cls")


def test_a_new_data_set_trains(monkeypatch):
    monkeypatch.setitem(common.SOURCES, "digits", None)  # so that it is removed after the test
    Path("data").mkdir()
    images = np.random.default_rng(0).integers(256, size=(110, 28, 28), dtype=np.uint8)
    np.savez("data/digits.npz", images=images, labels=np.arange(110) % 11 - 1)
    write_files("A new data set")
    run_commands(monkeypatch, "A new data set")
    result = json.loads(Path("runs/001/result.json").read_text())
    assert (result["labeled"], result["unlabeled"]) == (80, 10)


@pytest.mark.usefixtures("in_process_jobs")
def test_a_fifth_method_trains_and_compares(monkeypatch):
    pytest.importorskip("matplotlib")
    fixmatch = write_files("A fifth method")
    losses = [train_script(fixmatch, "shapes-cls", f"--threshold {x}").history.rows[-1]["consistency"] for x in (0, 1)]
    assert losses[0] > 0 == losses[1]
    run_commands(monkeypatch, "A fifth method")
    assert "| fixmatch |" in Path("studies/compare/compare.md").read_text("utf-8")


@pytest.mark.parametrize("dataset", ["shapes-cls", "shapes-seg"])
def test_feature_dropout_changes_the_consistency_loss(dataset):
    unimatch = write_files("A fifth method", "A loss on features")
    runs = [train_script(unimatch, dataset, f"--threshold 0 --lr 0 --feature-dropout {rate}") for rate in (0.01, 0.99)]
    assert 0 < runs[0].history.rows[0]["consistency"] < runs[1].history.rows[0]["consistency"]


def test_training_further(monkeypatch, capsys):
    run_commands(monkeypatch, "Training further")
    assert "Loaded the whole network" in capsys.readouterr().out


@pytest.mark.usefixtures("in_process_jobs")
def test_the_notebook_goes_from_the_data_to_the_comparison():
    pytest.importorskip("matplotlib")
    namespace = {}
    for cell in json.loads((ROOT / "docs/lab.ipynb").read_text("utf-8"))["cells"]:
        if cell["cell_type"] == "code":
            exec("".join(cell["source"]), namespace)
            namespace.update(EPOCHS=2, STEPS=2)
    (row,) = namespace["rows"]
    assert namespace["result"]["metric"] == "error" and len(row.compute_gains()) == 2
