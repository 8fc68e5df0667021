"""Files that look like ordinary input but mean something else."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import mean_teacher
from tools import predict

from .helpers import (
    create_classification_directory,
    create_random_image,
    create_segmentation_directory,
    load_data,
    raises_usage_error,
    save_image,
    train_script,
)


@pytest.mark.parametrize(("name", "mode"), [("a.png", "RGBA"), ("a.tif", "RGBA"), ("a.tif", "RGBX")])
def test_a_fourth_band_of_data_is_rejected(dataset_directory, name, mode):
    pixels = np.dstack([create_random_image(7), create_random_image(8)[..., 0]])
    save_image(Image.frombytes(mode, (56, 40), pixels.tobytes()), dataset_directory / "unlabeled" / name)
    with raises_usage_error(f"{name} has a fourth band"):
        load_data(dataset_directory)


@pytest.mark.parametrize("alpha", [np.full(56, 128), np.r_[[0] * 20, 60, 190, [255] * 34]], ids=["constant", "cutout"])
def test_real_transparency_is_accepted(dataset_directory, alpha):
    pixels = np.dstack([create_random_image(7), np.tile(alpha, (40, 1))]).astype(np.uint8)
    save_image(pixels, dataset_directory / "unlabeled/a.png")
    assert len(load_data(dataset_directory).unlabeled) == 1


def create_instance_mask(object_count, first_value=1):
    mask = np.zeros((40, 56), np.uint8)
    for index in range(object_count):
        row, column = divmod(index, 7)
        mask[8 * row : 8 * row + 4, 8 * column : 8 * column + 4] = first_value + index
    return mask


@pytest.mark.parametrize(
    "create_mask",
    [
        lambda index: create_instance_mask(3 + index),
        lambda index: create_instance_mask(35),
        lambda index: create_instance_mask(3, first_value=1 + 3 * index),
    ],
    ids=["varying counts", "equal counts", "numbered across masks"],
)
def test_instance_masks_are_rejected(dataset_directory, create_mask):
    for index, path in enumerate(sorted(dataset_directory.glob("*/masks/*.png"))):
        save_image(create_mask(index), path)
    with raises_usage_error("looks like an instance mask.*classes.txt"):
        load_data(dataset_directory)


def test_many_classes_in_every_mask_are_not_instances(tmp_path):
    assert load_data(create_segmentation_directory(tmp_path / "d", class_count=20)).class_count == 20


@pytest.mark.parametrize("template", ["{stem}_{part}.png", "{part}/{stem}.png", "{stem}/{part}.png"])
def test_a_mask_file_per_class_is_named_as_the_cause(dataset_directory, template):
    for path in list(dataset_directory.glob("train/masks/*.png")):
        for part in ("eye", "lip"):
            save_image(np.zeros((40, 56), np.uint8), path.parent / template.format(stem=path.stem, part=part))
        path.unlink()
    with raises_usage_error("eye.*lip.*mask file per class"):
        load_data(dataset_directory)


def test_predict_reads_a_class_directory_in_any_case_and_rejects_an_unknown_one(tmp_path, capsys):
    root = create_classification_directory(tmp_path / "d")
    train_script(mean_teacher, root, "--out run")
    (root / "val/dog").rename(root / "val/Dog")
    predict.main(["run", str(root / "val")])
    assert "on 4 images" in capsys.readouterr().out
    (root / "val/Dog").rename(root / "val/dogs")
    with raises_usage_error("dogs.*not a class of the run"):
        predict.main(["run", str(root / "val")])


def test_naming_the_classes_keeps_the_last_layer_of_an_earlier_run(dataset_directory):
    first = train_script(mean_teacher, dataset_directory, "--out first")
    Path(dataset_directory, "classes.txt").write_text("sky\nroad\ncar")
    second = train_script(mean_teacher, dataset_directory, "--weights first --lr 0")
    assert torch.equal(second.state["student"].last.weight, first.state["teacher"].last.weight)
