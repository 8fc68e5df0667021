"""Runs that releases 0.1.0 (format 1) and 0.2.0 (format 2) wrote. stored/generate.py describes them."""

import contextlib
import csv
import functools
import json
import tarfile
from dataclasses import fields
from pathlib import Path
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
from plumbing.config import BaseSettings
from plumbing.training import output_directory
from plumbing.training.checkpoints import load_checkpoint
from plumbing.training.migration import FORMAT_VERSION
from tools import compare, predict

from .helpers import ROOT, get_names, load_data, raises_usage_error, resume_run, train_script
from .stored import inputs

SCRIPT_BY_PREFIX = {"dual": dual_teacher, "mean": mean_teacher, "temporal": temporal_ensembling}
FORMAT_1_RUNS = [f"format-1/{name}" for name in ("dual_labeled", "dual_split", "mean_labeled", "mean_split")]
CLASSIFICATION_RUN = "format-1/temporal_classification"
FORMAT_2_RUNS = ["format-2/dual_labeled", "format-2/mean_split", "format-2/dual_aligned"]
SUPERVISED_RUNS = [f"format-{version}/{prefix}_supervised" for version in (1, 2) for prefix in ("dual", "mean")]
CHANGED_RUNS = ["format-1/dual_changed", "format-2/dual_changed"]


def extract_run(name):
    """Extract the run and its data sets into the working directory, and return the run's directory."""
    with tarfile.open(ROOT / "tests/stored/runs.tar.xz") as archive:
        archive.extractall(members=[member for member in archive if member.name.startswith(name)], filter="data")
    inputs.create_datasets(Path())
    directory = Path(name)
    if (directory / "template.pt").exists():
        inputs.fill_checkpoint(directory / "template.pt", directory / "checkpoint.pt")
    return directory


def get_dataset(directory):
    return "classification" if directory.name.endswith("classification") else "segmentation"


def resume_stored_run(directory, *flags):
    script = SCRIPT_BY_PREFIX[directory.name.partition("_")[0]]
    custom = inputs.TinyNetwork if directory.parent.name == "format-2" else None
    with mock.patch.object(common, "build_network", functools.partial(common.build_network, custom=custom)):
        return resume_run(script, directory, "--dataset", get_dataset(directory), *flags)


def read_names(path):
    return set(path.read_text().split())


def read_expected_validation_names(directory):
    return read_names(directory.with_suffix(".expected") / "validation.txt")


def read_csv(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def read_config(directory):
    return json.loads((directory / "config.json").read_text())


@contextlib.contextmanager
def record_initial_state():
    """Yields a dict that receives the run's state as it is before the first step."""
    state = {}
    iterate_epochs = common.Run.iterate_epochs

    def record_and_iterate(run):
        state.update(run.checkpointer.snapshot_state(run.history))
        return iterate_epochs(run)

    with mock.patch.object(common.Run, "iterate_epochs", record_and_iterate):
        yield state


@pytest.mark.parametrize("name", [*FORMAT_1_RUNS, *FORMAT_2_RUNS, *SUPERVISED_RUNS, *CHANGED_RUNS])
def test_a_stored_run_predicts_the_masks_that_its_release_did(name):
    directory = extract_run(name)
    network_flags = ["--network", f"{inputs.__file__}:TinyNetwork"] if name.startswith("format-2") else []
    predict.main([name, "inputs", "--out", "predictions", "--device", "cpu", *network_flags])

    for file_name in ("input0.png", "input1.png"):
        with Image.open(directory.with_suffix(".expected") / file_name) as expected:
            assert len(np.unique(expected)) > 1
            with Image.open(Path("predictions", file_name)) as actual:
                np.testing.assert_array_equal(actual, expected)


def test_a_stored_run_predicts_the_classes_that_its_release_did():
    directory = extract_run(CLASSIFICATION_RUN)
    predict.main([CLASSIFICATION_RUN, "inputs", "--out", "predictions", "--device", "cpu"])

    expected_rows = read_csv(directory.with_suffix(".expected") / "predictions.csv")
    for actual, expected in zip(read_csv(Path("predictions/predictions.csv")), expected_rows, strict=True):
        assert (actual["file"], actual["class"]) == (expected["file"], expected["class"])
        assert float(actual["confidence"]) == pytest.approx(float(expected["confidence"]), abs=2e-4)


@pytest.mark.parametrize("name", [*FORMAT_1_RUNS, CLASSIFICATION_RUN, *FORMAT_2_RUNS, *SUPERVISED_RUNS])
def test_a_stored_run_resumes_from_its_state_with_its_own_split(name):
    directory = extract_run(name)
    labeled_names = read_names(directory / "labeled.txt")
    stored = torch.load(directory / "checkpoint.pt")
    with record_initial_state() as initial:
        resume_stored_run(directory)

    assert read_names(directory / "labeled.txt") == labeled_names
    assert read_names(directory / "validation.txt") == read_expected_validation_names(directory)

    # It starts from every stored tensor.
    method_state_names = {"dual": ["teachers"], "mean": ["teacher"], "temporal": ["ensemble"]}
    state_names = [] if name in SUPERVISED_RUNS else method_state_names[directory.name.partition("_")[0]]
    for state_name in ["student", "normalize", "random", *state_names]:
        torch.testing.assert_close(initial[state_name], stored[state_name], rtol=0, atol=0)
    torch.testing.assert_close(initial["optimizer"]["state"], stored["optimizer"]["state"], rtol=0, atol=0)

    # It trains the remaining epoch, and is then stored in the current format.
    final = torch.load(directory / "checkpoint.pt")
    assert [row["step"] for row in final["log"]] == [2, 4]
    assert final["log"][0]["supervised"] == stored["log"][0]["supervised"]
    assert {state["step"].item() for state in final["optimizer"]["state"].values()} == {4}
    assert final["format"] == read_config(directory)["format"] == FORMAT_VERSION


def test_renamed_settings_keep_their_values():
    directory = extract_run("format-2/dual_labeled")
    resume_stored_run(directory)
    settings = read_config(directory)
    assert (settings["ema_warmup"], settings["cutout"], settings["cutout_bars"]) == (7, 0.125, True)
    assert not settings.keys() & {"fresh", "hole", "bars"}


@pytest.mark.parametrize("name", ["format-1/dual_labeled", "format-1/mean_labeled", "format-2/mean_split"])
def test_a_setting_that_a_stored_run_lacks_does_not_come_from_the_recipe(name):
    directory = extract_run(name)
    script = SCRIPT_BY_PREFIX[directory.name.partition("_")[0]]
    argv = ["--resume", name, "--dataset", "segmentation"]
    config = common.read_flags(script.Config, {"segmentation": dict(cutmix=0.5, dice_weight=1.0, rotate=9.0)}, argv)
    assert (config.cutmix, config.dice_weight, config.rotate) == (0, 0, 0)
    missing = {setting.name for setting in fields(BaseSettings)} - output_directory.read_config(directory).keys()
    assert not missing, "migrate_run needs the old behavior's value for these settings"


@pytest.mark.parametrize("script", [pi_model, temporal_ensembling, mean_teacher])
def test_a_setting_that_a_script_gained_takes_its_default_in_a_stored_run(script):
    train_script(script, "shapes-seg", "--epochs 1 --out run")
    settings = json.loads(Path("run/config.json").read_text())
    del settings["weight_ramp_up"]
    Path("run/config.json").write_text(json.dumps(settings))

    config = common.read_flags(script.Config, {"shapes-seg": dict(weight_ramp_up=1.0)}, ["--resume", "run"])
    assert config.weight_ramp_up is None

    train_script(script, "shapes-seg", "--epochs 1 --seed 5 --out current")
    assert len(compare.main(["run", "current"])) == 1  # one row, with both seeds


def test_a_format_3_run_keeps_its_augmentation_whole_images_and_near_duplicates():
    directory = extract_run("format-2/dual_labeled")
    resume_stored_run(directory)
    added = ("tile", "center_crop", "hue_jitter", "group_sources")
    settings = {name: value for name, value in read_config(directory).items() if name not in added}
    (directory / "config.json").write_text(json.dumps(settings | dict(format=3, jitter=False, warp=0.0, cutout=0.2)))

    config = common.read_flags(dual_teacher.Config, dual_teacher.RECIPES, ["--resume", str(directory)])
    assert [getattr(config, name) for name in added] == [0, True, True, False]
    assert (config.jitter, config.warp, config.cutout, config.mirror) == (None, None, 0.2, True)


def test_a_format_4_run_keeps_mixing_its_labeled_crops_and_its_other_settings():
    train_script(mean_teacher, "shapes-seg", "--epochs 1 --no-jitter --out run")
    settings = read_config(Path("run"))
    del settings["mix_labeled"]
    Path("run/config.json").write_text(json.dumps(settings | dict(format=4)))

    config = common.read_flags(mean_teacher.Config, {"shapes-seg": dict(mix_labeled=False)}, ["--resume", "run"])
    assert config.mix_labeled is True
    assert config.jitter is False


def test_a_migrated_run_is_compared_with_current_runs_of_the_same_settings():
    directory = extract_run("format-2/dual_labeled")
    old_settings = read_config(directory)
    resume_stored_run(directory)

    old_directory = Path("old")
    old_directory.mkdir()
    (old_directory / "config.json").write_text(
        json.dumps(old_settings | {"dataset": read_config(directory)["dataset"], "seed": 4})
    )
    for file_name in ("result.json", "log.csv"):
        (old_directory / file_name).write_bytes((directory / file_name).read_bytes())
    assert len(compare.main([str(directory), "old"])) == 1


@pytest.mark.parametrize(("name", "notice_count"), [("format-2/dual_aligned", 1), ("format-2/dual_labeled", 0)])
def test_a_run_that_used_align_says_that_it_continues_without_it(name, notice_count, capsys):
    resume_stored_run(extract_run(name))
    assert capsys.readouterr().out.count("used --align") == notice_count


def test_the_plain_script_rejects_a_run_with_a_change_by_name():
    with raises_usage_error("uniform_drop"):
        resume_stored_run(extract_run("format-2/dual_changed"))


def test_a_format_1_run_that_may_have_had_a_change_needs_confirmation():
    directory = extract_run("format-1/dual_changed")
    with raises_usage_error("--change .* add --compile off"):
        resume_stored_run(directory)
    assert resume_stored_run(directory, "--compile", "off")["labeled"] == 4


def test_a_newer_format_is_rejected():
    train_script(dual_teacher, "shapes-cls", "--epochs 1 --out run")
    directory = Path("run")
    newer = {"format": FORMAT_VERSION + 1}
    (directory / "config.json").write_text(json.dumps(read_config(directory) | newer))
    torch.save(torch.load(directory / "checkpoint.pt") | newer, directory / "checkpoint.pt")

    with raises_usage_error(f"has format {FORMAT_VERSION + 1}"):
        common.read_flags(dual_teacher.Config, dual_teacher.RECIPES, ["--resume", "run"])
    with raises_usage_error(f"has format {FORMAT_VERSION + 1}"):
        load_checkpoint(directory)


@pytest.mark.parametrize("flag", ["--weights {}", "--split {}/labeled.txt"])
@pytest.mark.parametrize("name", ["format-1/dual_labeled", "format-1/mean_split", CLASSIFICATION_RUN])
def test_a_new_run_that_builds_on_a_format_1_run_keeps_its_holdout(name, flag):
    directory = extract_run(name)
    expected_names = read_expected_validation_names(directory)
    assert get_names(load_data(get_dataset(directory), "--seed 8").val) != expected_names
    assert get_names(load_data(get_dataset(directory), "--seed 8", flag.format(name)).val) == expected_names


def test_a_format_1_run_keeps_its_class_table_although_a_class_file_is_now_read():
    directory = extract_run("format-1/dual_labeled")
    Path("segmentation/labelmap.txt").write_text("a:0,0,0::\nb:1,1,1::\nc:2,2,2::")
    assert load_data("segmentation").classes.names == ["a", "b", "c"]
    assert resume_stored_run(directory)["classes"] == ["0", "1", "2"]
