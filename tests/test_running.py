"""Flags, metrics, the output directory, and interruptions."""

import csv
import json
import math
import os
import random
import signal
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

import common
import dual_teacher
import mean_teacher
import pi_model
import temporal_ensembling
from common import IGNORE
from plumbing.models.windows import Prediction
from plumbing.training import checkpoints, visualization
from plumbing.training.checkpoints import load_checkpoint
from plumbing.training.output_directory import RUN_FILES
from plumbing.training.report import format_class_scores

from .helpers import (
    ROOT,
    SCRIPTS,
    assert_same_checkpoint,
    build_argv,
    create_random_image,
    create_segmentation_directory,
    create_striped_mask,
    get_names,
    interrupt_training,
    load_data,
    parametrize_scripts,
    parametrize_tasks,
    parse_config,
    raises_usage_error,
    record_calls,
    resume_run,
    save_image,
    start_python,
    train_script,
)


def test_without_flags_each_script_has_its_papers_headline_settings():
    pi, temporal, mean, dual = (common.read_flags(script.Config, script.RECIPES, []) for script in SCRIPTS)
    for config in (pi, temporal, mean):
        assert (config.dataset, config.labeled, config.backbone) == ("cifar10", 4000, "convnet13")
        assert (config.epochs, config.batch_size, config.lr, config.labeled_ratio) == (300, 100, 0.003, 0)
        assert (config.zca, config.jitter, config.shift, config.noise) == (True, None, 2, 0.15)
    assert (pi.weight, temporal.weight, mean.weight, temporal.alpha) == (100, 30, 100, 0.6)
    assert (dual.dataset, dual.labeled, dual.backbone, dual.crop, dual.batch_size) == ("voc", 1464, "resnet50", 320, 8)
    assert (dual.teachers, dual.alpha, dual.threshold, dual.drop_rate, dual.jitter) == (2, 0.99, 0.95, 0.1, None)


def test_help_shows_the_recipes_values_without_importing_torchvision():
    process = start_python("-X", "importtime", ROOT / "dual_teacher.py", "--help", "--dataset", "shapes-seg")
    output = " ".join(process.communicate()[0].split())
    assert process.returncode == 0
    assert f"(default: {dual_teacher.RECIPES['shapes-seg']['backbone']!r})" in output
    assert "| torchvision" not in output  # a row of the import time table


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--lr nan", "--lr must be 0 or more"),
        ("--lr inf", "--lr must be"),
        ("--alpha -1", "from 0 to 1"),
        ("--batch-size 1", "2 or more"),
        ("--epochs x", "invalid int"),
        ("--color", "unrecognized"),
        ("--dataset missing", "a directory that contains train/"),
        ("--backbone convnet13", "convnet13 is for classification"),
        ("--dataset shapes-cls --backbone unet", "unet is for segmentation"),
        ("--weights imagenet", "resnet8 has no ImageNet weights"),
        ("--black 5 --white 2", "be above it"),
        ("--device cuda:99", "not available"),
        ("--crop 3", "16 or more"),
        ("--labeled 5 --split a", "one of them"),
        ("--zca", "whitening is for classification"),
        ("--resume missing", "config.json is missing"),
    ],
)
def test_an_invalid_flag_is_rejected(flags, message):
    with raises_usage_error(message):
        load_data("shapes-seg", flags)


def create_prediction(*pixels):
    """One image with one row of pixels. Each is a class index and its probability."""
    return Prediction(*(torch.tensor([[values]]) for values in zip(*pixels, strict=True)))


def test_miou_comes_from_one_confusion_matrix_and_skips_absent_classes():
    metrics = common.Metrics(4, common.Settings(dataset="voc", device="cpu"))
    metrics.update(create_prediction((0, 0.99), (1, 0.99), (2, 0.5)), torch.tensor([[[0, 0, IGNORE]]]))
    metrics.update(create_prediction((1, 0.99), (1, 0.5), (3, 0.5)), torch.tensor([[[1, 1, 1]]]))
    assert metrics.compute_summary() == pytest.approx({"miou": 100 / 3, "confident": 60, "confident_right": 200 / 3})
    table = format_class_scores([*"abcd"], metrics.compute_per_class().tolist())
    assert " ".join(table.split()) == "a 50.0 b 50.0 c n/a d 0.0"


def test_the_error_rate_counts_images_not_classes():
    metrics = common.Metrics(2, common.Settings(device="cpu"))
    metrics.update(Prediction(torch.zeros(4).long(), torch.ones(4)), torch.tensor([0, 0, 0, 1]))
    assert metrics.compute_summary()["error"] == 25


def test_the_output_directory_has_the_log_the_result_and_the_split():
    train_script(mean_teacher, "shapes-cls")
    train_script(mean_teacher, "shapes-seg", "--epochs 3 --eval-every 2 --labeled 16")
    directory = Path("runs/002")
    assert {path.name for path in directory.glob("[!.]*")} == {*RUN_FILES, "samples.png", "step.png"}

    rows = list(csv.DictReader((directory / "log.csv").read_text().splitlines()))
    assert [(row["step"], bool(row["student_miou"])) for row in rows] == [("3", False), ("6", True), ("9", True)]
    result = json.loads((directory / "result.json").read_text())
    assert (result["metric"], result["labeled"], result["unlabeled"], result["classes"][1]) == ("miou", 16, 64, "disc")
    assert result["score"] == pytest.approx(float(rows[-1]["teacher_miou"]), abs=1e-5)

    labeled_names = (directory / "labeled.txt").read_text().split()
    assert len(labeled_names) == 16
    assert get_names(load_data("shapes-seg", "--split", directory / "labeled.txt").labeled) == set(labeled_names)
    with raises_usage_error("already holds a run"):
        train_script(mean_teacher, "shapes-seg", "--out", directory)


@parametrize_scripts
@parametrize_tasks
def test_a_resumed_run_equals_an_uninterrupted_one(script, dataset):
    flags = "--epochs 4 --threshold 0.3 --batch-size 16"
    train_script(script, dataset, flags, "--out uninterrupted")
    interrupt_training(script, dataset, flags, "--out interrupted", step=7)
    assert load_checkpoint(Path("interrupted/checkpoint.pt"))["log"][-1]["epoch"] == 2
    resume_run(script, Path("interrupted").rename("moved"))
    assert_same_checkpoint("moved", "uninterrupted")


def test_a_resumed_supervised_run_equals_an_uninterrupted_one():
    train_script(pi_model, "shapes-seg", "--supervised --out uninterrupted")
    interrupt_training(pi_model, "shapes-seg", "--supervised --out interrupted", step=4)
    resume_run(pi_model, "interrupted")
    assert_same_checkpoint("interrupted", "uninterrupted")


def test_a_resumed_ensemble_buffer_keeps_its_stored_resolution():
    create_buffer = mock.Mock(side_effect=lambda data, count: torch.zeros(data.image_count, count, 5, 5).half())
    with mock.patch.object(common, "create_ensemble_buffer", create_buffer):
        train_script(temporal_ensembling, "shapes-seg", "--out uninterrupted")
        interrupt_training(temporal_ensembling, "shapes-seg", "--out interrupted", step=4)
    resume_run(temporal_ensembling, "interrupted")
    assert_same_checkpoint("interrupted", "uninterrupted")


@pytest.mark.parametrize(("side", "dtype"), [(40, torch.float16), (5, torch.float32), (1, torch.float32)])
def test_resuming_rejects_a_state_tensor_of_another_shape(side, dtype):
    def create_buffer(data, channel_count):
        return torch.zeros(data.image_count, channel_count, side, side, dtype=dtype)

    with mock.patch.object(common, "create_ensemble_buffer", create_buffer):
        interrupt_training(temporal_ensembling, "shapes-seg", "--out interrupted", step=4)
    with raises_usage_error("the ensemble in .* does not match this script's"):
        resume_run(temporal_ensembling, "interrupted")


def test_a_run_killed_at_random_times_equals_an_uninterrupted_one(dataset_directory):
    flags = "--labeled 2 --epochs 60 --steps-per-epoch 1"
    rng = random.Random(0)
    checkpoint_path = Path("killed/checkpoint.pt")
    train_script(dual_teacher, dataset_directory, flags, "--out uninterrupted")

    argv = build_argv(dataset_directory, flags, "--out killed")
    for signal_number in (signal.SIGKILL, signal.SIGTERM, signal.SIGINT):
        with start_python(ROOT / "dual_teacher.py", *argv) as process:
            assert any("epoch " in line and "supervised" in line for line in process.stdout)
            time.sleep(rng.random() * 0.03)  # the first checkpoint is being written
            process.send_signal(signal_number)
            assert "Traceback" not in process.stdout.read()
        assert not checkpoint_path.exists() or load_checkpoint(checkpoint_path)["log"]
        argv = ["--resume", "killed"]
    resume_run(dual_teacher, "killed")
    assert_same_checkpoint("killed", "uninterrupted")


def test_a_full_disk_keeps_the_last_checkpoint():
    train_script(dual_teacher, "shapes-cls", "--out uninterrupted")
    interrupt_training(dual_teacher, "shapes-cls", "--out run", step=4)
    expected_bytes = Path("run/checkpoint.pt").read_bytes()

    def write_partial_file(content, file):
        file.write(b"partial")
        raise OSError(28, "No space left on device")

    with mock.patch.object(torch, "save", write_partial_file), raises_usage_error("Free some disk space"):
        resume_run(dual_teacher, "run")
    assert Path("run/checkpoint.pt").read_bytes() == expected_bytes and not Path("run/result.json").exists()
    resume_run(dual_teacher, "run")
    assert_same_checkpoint("run", "uninterrupted")


def test_nan_stops_the_run_and_keeps_the_last_finite_checkpoint():
    rates = [0.001] * 5 + [math.nan]
    with mock.patch.object(common, "get_polynomial_lr", side_effect=rates), raises_usage_error("NaN by step 6"):
        train_script(dual_teacher, "shapes-cls", "--out run")
    checkpoint = load_checkpoint(Path("run/checkpoint.pt"))
    assert len(checkpoint["log"]) == 1
    assert all(tensor.isfinite().all() for tensor in checkpoint["student"].values())


def test_resume_rejects_other_settings_and_another_script(dataset_directory):
    interrupt_training(mean_teacher, dataset_directory, "--out run", step=4)
    with raises_usage_error("drop --epochs"):
        resume_run(mean_teacher, "run", "--epochs", 9)
    with raises_usage_error(r"settings that this script lacks \(alpha, alpha_early\)"):
        resume_run(pi_model, "run")


def test_resume_accepts_only_the_runs_own_directory_as_out():
    interrupt_training(mean_teacher, "shapes-cls", "--out run", step=4)
    with raises_usage_error("not in --out .*other. Drop --out"):
        resume_run(mean_teacher, "run", "--out", "other")
    resume_run(mean_teacher, "run", "--out", "./run/")
    assert Path("run/result.json").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="other systems reject these file names")
def test_a_run_resumes_with_file_names_that_are_not_a_line_of_utf8(dataset_directory):
    stems = {"train0": b"caf\xe9", "train1": b"caf\xe8", "train2": b"a\nb", "train3": b"a\xc2\x85b", "val0": b"\xff"}
    for stem, new_stem in stems.items():
        for path in list(dataset_directory.rglob(f"{stem}.png")):
            path.rename(path.with_stem(os.fsdecode(new_stem)))
    expected = train_script(mean_teacher, dataset_directory, "--out whole").data.labeled
    interrupt_training(mean_teacher, dataset_directory, "--out run", step=4)
    resume_run(mean_teacher, "run")
    assert_same_checkpoint("run", "whole")
    assert get_names(load_data(dataset_directory, "--split run/labeled.txt").labeled) == get_names(expected)


def test_a_split_file_that_is_not_utf8_is_rejected(dataset_directory):
    Path("split.txt").write_text("train0\ncafé", "latin-1")
    with raises_usage_error("split.txt.*encoded as UTF-8"):
        load_data(dataset_directory, "--split split.txt")


def test_resume_rejects_another_script_whose_settings_are_a_subset():
    train_script(temporal_ensembling, "shapes-cls", "--out run")
    with raises_usage_error("no teacher, so another script"):
        resume_run(mean_teacher, "run")


@pytest.mark.parametrize(
    ("path", "pixels"),
    [
        ("unlabeled/new.png", create_random_image(77)),
        ("unlabeled/old.png", create_random_image(77)),
        ("train/images/train0.png", create_random_image(77)),
        ("train/masks/train0.png", create_striped_mask(5)),
        ("val/images/val0.png", create_random_image(77)),
        ("val/masks/val0.png", create_striped_mask(5)),
    ],
)
def test_resume_rejects_changed_data(dataset_directory, path, pixels):
    save_image(create_random_image(76), dataset_directory / "unlabeled/old.png")
    interrupt_training(mean_teacher, dataset_directory, "--out run", step=4)
    save_image(pixels, dataset_directory / path)
    with raises_usage_error("have changed"):
        resume_run(mean_teacher, "run")


def test_resume_accepts_moved_data(tmp_path):
    dataset = create_segmentation_directory(tmp_path / "project/data", splits=[("train", 10)])
    train_script(mean_teacher, dataset, "--labeled 3 --out uninterrupted")
    for name in ("project/inside", "outside"):
        interrupt_training(mean_teacher, dataset, "--labeled 3 --out", name, step=4)
    Path("project").rename("renamed")

    resume_run(mean_teacher, "renamed/inside")
    with raises_usage_error("add --dataset"):
        resume_run(mean_teacher, "outside")
    resume_run(mean_teacher, "outside", "--dataset", "renamed/data")
    assert_same_checkpoint("renamed/inside", "uninterrupted")
    assert_same_checkpoint("outside", "uninterrupted")


def test_a_gpu_run_resumes_on_the_cpu():
    interrupt_training(mean_teacher, "shapes-cls", "--out run", step=4)
    config_path = Path("run/config.json")
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | {"device": "cuda", "precision": "fp16"}))
    checkpoint = load_checkpoint(Path("run"))
    for group in checkpoint["optimizer"]["param_groups"]:
        group["capturable"] = True
    torch.save(checkpoint | {"scaler": {"scale": 2.0}}, "run/checkpoint.pt")

    resume_run(mean_teacher, "run", "--device", "cpu")
    checkpoint = load_checkpoint(Path("run"))
    assert len(checkpoint["log"]) == 2 and checkpoint["config"]["precision"] != "fp16"


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (common.UsageError("--lr is invalid."), "^error: --lr is invalid.$"),
        (torch.OutOfMemoryError(), "--batch-size or --crop"),
        (KeyboardInterrupt(), "Interrupted.*--resume"),
    ],
)
def test_an_error_that_is_not_a_bug_exits_with_one_line(error, message):
    with pytest.raises(SystemExit, match=message), common.handle_usage_errors():
        raise error


def test_training_twice_with_one_config_is_rejected_and_changes_nothing():
    config = parse_config(pi_model, "shapes-cls", "--out run")
    result = pi_model.train(config)
    expected_files = {path: path.read_bytes() for path in Path("run").glob("[!.]*")}
    with raises_usage_error("already holds a run"):
        pi_model.train(config)
    assert {path: path.read_bytes() for path in expected_files} == expected_files
    assert result["score"] == json.loads((result["folder"] / "result.json").read_text())["score"]


def test_the_output_directory_is_locked_until_its_process_is_killed(dataset_directory):
    with start_python(ROOT / "pi_model.py", *build_argv(dataset_directory, "--epochs 9999 --out run")) as process:
        try:
            assert any("epoch " in line and "consistency" in line for line in process.stdout)
            with raises_usage_error("another run is using"):
                resume_run(pi_model, "run")
        finally:
            process.kill()
    with mock.patch.object(common.Run, "log_step", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        resume_run(pi_model, "run")


def test_of_two_runs_that_load_concurrently_for_one_directory_the_second_is_rejected():
    second_data = load_data("shapes-cls", "--out run")
    train_script(dual_teacher, "shapes-cls", "--out run")
    with mock.patch.object(common, "load_data", return_value=second_data), raises_usage_error("already holds a run"):
        dual_teacher.train(second_data.config)


def test_checkpoints_are_written_at_intervals_and_sigterm_loses_no_finished_epoch():
    log_step = common.Run.log_step

    def log_or_terminate(run, values):
        if run.step == 16:
            signal.raise_signal(signal.SIGTERM)
        log_step(run, values)

    with (
        record_calls(torch, "save") as writes,
        mock.patch.object(common.Run, "log_step", log_or_terminate),
        pytest.raises(SystemExit, match="Interrupted"),
        common.handle_usage_errors(),
    ):
        train_script(pi_model, "shapes-cls", "--epochs 9 --out run")
    assert [len(write.obj["log"]) for write in writes] == [1, 5]

    with record_calls(torch, "save") as writes, mock.patch.object(checkpoints, "SAVE_INTERVAL", 0):
        resume_run(pi_model, "run")
    assert [len(write.obj["log"]) for write in writes] == [6, 7, 8, 9]


def test_a_failed_evaluation_loses_no_training():
    uninterrupted = train_script(pi_model, "shapes-seg", "--eval-every 2")
    with mock.patch.object(common.Data, "evaluate", side_effect=MemoryError), pytest.raises(MemoryError):
        train_script(pi_model, "shapes-seg", "--eval-every 2 --out run")
    with record_calls(common, "step_optimizer") as steps:
        assert resume_run(pi_model, "run")["score"] == uninterrupted.result["score"]
    assert not steps


@parametrize_scripts
@parametrize_tasks
def test_step_png_shows_the_students_input(script, dataset):
    with record_calls(visualization, "save_grid") as grids, record_calls(common.Network, "forward") as passes:
        run = train_script(script, dataset, "--epochs 1")
    (rows,) = [grid.rows for grid in grids if grid.path.name == "step.png"]
    assert list(rows)[:4] == ["weak view", "target", "confidence", "student's view"]
    assert ("mixed target" in rows) == (script is dual_teacher)

    inputs = [call.images for call in passes if call.self is run.state["student"] and call.result.requires_grad]
    if script is dual_teacher:  # it records the images before normalization
        inputs = [images / run.data.normalize.scale + run.data.normalize.mean for images in inputs]

    # A forward pass may concatenate several views, so compare every window of four images.
    windows = [images[start : start + 4] for images in inputs for start in range(len(images) - 3)]
    tiles = [visualization.create_image_tiles(window) for window in windows]
    assert np.abs(np.subtract(tiles, rows["student's view"], dtype=int)).max(axis=(1, 2, 3, 4)).min() <= 1


@parametrize_scripts
def test_a_supervised_run_writes_step_png(script):
    assert (train_script(script, "shapes-seg", "--supervised").directory / "step.png").exists()
