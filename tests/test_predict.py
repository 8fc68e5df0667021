import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import common
import dual_teacher
import mean_teacher
from tools import predict

from .helpers import (
    create_classification_directory,
    create_palette_mask,
    create_random_image,
    create_segmentation_directory,
    raises_usage_error,
    record_calls,
    save_image,
    train_script,
)

COLORS = np.array([[0, 0, 9], [10, 200, 30], [255, 255, 255]], np.uint8)


def read_pixels(path, mode="RGB"):
    with Image.open(path) as image:
        return np.asarray(image.convert(mode))


@pytest.mark.parametrize(
    ("encode_mask", "mode"),
    [
        (lambda ids: create_palette_mask(np.array([0, 1, 15])[ids]), "P"),
        (lambda ids: COLORS[ids], "RGB"),
        (lambda ids: ids.astype(np.uint16) * 1000, "I"),
    ],
)
def test_written_masks_are_in_the_users_values_and_reproduce_the_score(tmp_path, capsys, encode_mask, mode):
    root = create_segmentation_directory(tmp_path / "d", encode_mask)
    train_script(mean_teacher, root, "--out run --size 48 --lr 0.01")
    shutil.rmtree(root / "train")
    predict.main(["run", str(root / "val"), "--out", "out", "--overlay", "--device", "cpu"])
    score = json.loads(Path("run/result.json").read_text())["score"]
    assert f"miou {score:.2f} on 2 images" in capsys.readouterr().out
    predicted, expected = (
        np.stack([read_pixels(f"{directory}/val{index}.png", mode) for index in (0, 1)]).reshape(2 * 40 * 56, -1)
        for directory in ("out", root / "val/masks")
    )
    areas = [((predicted == value).all(1), (expected == value).all(1)) for value in np.unique(expected, axis=0)]
    assert 100 * np.mean([(a & b).sum() / (a | b).sum() for a, b in areas]) == pytest.approx(score)
    assert read_pixels("out/val0.overlay.jpg").shape == (40, 56, 3)


def test_one_image_gets_a_mask_of_its_displayed_size_and_nothing_is_overwritten(dataset_directory):
    train_script(dual_teacher, dataset_directory, "--out run")
    exif = Image.Exif()
    exif[0x0112] = 6
    save_image(create_random_image(0, 65, 97), Path("new/a.b.jpg"), exif=exif)
    predict.main(["run", "new/a.b.jpg", "--out", "out"])
    assert read_pixels("out/a.b.png").shape == (97, 65, 3)
    with raises_usage_error("add --overwrite"):
        predict.main(["run", "new", "--out", "out"])
    with raises_usage_error("would replace your own files"):
        predict.main(
            ["run", str(dataset_directory / "val"), "--out", str(dataset_directory / "val/masks"), "--overwrite"]
        )
    with raises_usage_error("checkpoint.pt is missing"):
        predict.main(["new", "new", "--out", "other"])


def test_classes_are_written_to_a_csv_with_formulas_escaped(tmp_path, capsys):
    root = create_classification_directory(tmp_path / "d", class_names=("=1+1", "@a,b"))
    run = train_script(mean_teacher, root, "--out run --zca --crop 16")
    predict.main(["run", str(root / "val"), "--out", "out", "--device", "cpu"])
    assert f"error {run.history.rows[-1]['teacher_error']:.2f} on 4 images" in capsys.readouterr().out
    rows = list(csv.DictReader(Path("out/predictions.csv").read_text().splitlines()))
    assert [row["file"] for row in rows] == ["'=1+1/0.png", "'=1+1/1.png", "'@a,b/0.png", "'@a,b/1.png"]
    model, classes, _ = predict.load_run("run", "cpu")
    confidence, labels = model(next(iter(run.data.val_batches)).images.permute(0, 3, 1, 2) / 255).softmax(1).max(1)
    assert [row["class"] for row in rows] == ["'" + classes.names[label] for label in labels]
    torch.testing.assert_close(torch.tensor([float(row["confidence"]) for row in rows]), confidence, atol=1e-4, rtol=0)


def test_overwrite_replaces_only_what_predict_wrote(dataset_directory):
    train_script(dual_teacher, dataset_directory, "--out run")
    original = (dataset_directory / "val/masks/val0.png").read_bytes()
    with raises_usage_error("would replace your own files"):
        predict.main(
            ["run", str(dataset_directory / "val/images"), "--out", str(dataset_directory / "val/masks"), "--overwrite"]
        )
    assert (dataset_directory / "val/masks/val0.png").read_bytes() == original
    for flags in ([], ["--overwrite"]):
        predict.main(["run", str(dataset_directory / "val"), "--out", "out", "--overlay", *flags])


def test_without_out_it_only_scores_and_saves_the_scores(dataset_directory):
    run = train_script(dual_teacher, dataset_directory, "--out run")
    before = set(Path().rglob("*"))
    predict.main(["run", str(dataset_directory / "val"), "--device", "cpu"])
    assert {path.parts[1] for path in set(Path().rglob("*")) - before} == {"scores-val.json", "scores-val"}
    saved = json.loads(Path("run/scores-val.json").read_text())
    assert (saved["score"], saved["per_class"]) == (run.result["score"], run.result["per_class"])
    with raises_usage_error("no true labels"):
        predict.main(["run", str(dataset_directory / "val/images")])


@pytest.mark.parametrize(
    ("training_white", "input_white", "is_accepted"),
    [(255, 4095, True), (4095, 255, True), (65535, 4095, False), (4095, 65535, False), (4095, 16383, False)],
)
def test_another_bit_depth_than_the_runs_is_read_correctly_or_rejected(
    dataset_directory, training_white, input_white, is_accepted
):
    def convert_bit_depth(pixels, white):
        return pixels if white == 255 else (pixels * (white / 255)).round().astype(np.uint16)

    for path in dataset_directory.glob("*/images/*.png"):
        save_image(convert_bit_depth(read_pixels(path)[..., 0], training_white), path)
    train_script(dual_teacher, dataset_directory, "--out run")
    save_image(convert_bit_depth(create_random_image(0)[..., 0], input_white), Path("new/a.png"))
    command = ["run", "new", "--out", "out"]
    if not is_accepted:
        with raises_usage_error(f"--white {input_white}"):
            predict.main(command)
        command += ["--white", str(input_white)]
    with record_calls(common, "predict_logits") as calls:
        predict.main(command)
    assert np.array_equal(calls[0].batch.images[0, ..., 0], create_random_image(0)[..., 0])
