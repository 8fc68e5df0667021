"""A user's own data set: mask encodings, class files, image formats and invalid files."""

import io
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image

import common
import dual_teacher
from common import IGNORE
from plumbing.data.images import open_image, read_image

from .helpers import (
    create_classification_directory,
    create_palette_mask,
    create_random_image,
    create_segmentation_directory,
    create_striped_mask,
    get_training_batch,
    load_data,
    parametrize_scripts,
    raises_usage_error,
    save_image,
    train_script,
)

COLORS = np.array([[0, 0, 0], [10, 200, 30], [255, 255, 255]], np.uint8)


def get_first_mask(data):
    return get_training_batch(data).labels[0].numpy()


MASK_ENCODINGS = {
    "palette": create_palette_mask,
    "palette with gaps": lambda mask: create_palette_mask(np.array([0, 1, 15])[mask]),
    "gray as RGB": lambda mask: Image.fromarray(mask).convert("RGB"),
    "gray as RGBA": lambda mask: Image.fromarray(mask).convert("RGBA"),
    "gray with alpha": lambda mask: Image.fromarray(mask).convert("LA"),
    "16 bits": lambda mask: mask.astype(np.uint16),
    "large ids": lambda mask: mask.astype(np.uint16) * 1000,
    "from 1": lambda mask: mask + 1,
    "colors": lambda mask: COLORS[mask],
    "colors, some as a palette": lambda mask: (
        create_palette_mask(mask, COLORS.tobytes()) if mask[0, 0] else COLORS[mask]
    ),
}


@pytest.mark.parametrize("encoding", MASK_ENCODINGS)
def test_every_mask_encoding_gives_the_same_labels(tmp_path, encoding):
    data = load_data(create_segmentation_directory(tmp_path / "dataset", MASK_ENCODINGS[encoding]))
    assert np.array_equal(get_training_batch(data).labels, [create_striped_mask(index) for index in range(6)])
    assert len(data.classes.names) == 3


@pytest.mark.parametrize("class_file_text", ["", "ground\nthing"])
@pytest.mark.parametrize(
    "encode_mask", [lambda mask: mask * 255, lambda mask: mask > 0, lambda mask: mask[..., None].repeat(3, 2) * 255]
)
def test_in_binary_masks_255_is_foreground(tmp_path, encode_mask, class_file_text):
    root = create_segmentation_directory(tmp_path / "dataset", encode_mask, class_count=2)
    if class_file_text:
        (root / "classes.txt").write_text(class_file_text)
    assert np.array_equal(get_first_mask(load_data(root)), create_striped_mask(0, 2))


def test_mixed_binary_mask_encodings_are_rejected(tmp_path):
    root = create_segmentation_directory(tmp_path / "dataset", lambda mask: mask * (255 if mask[0, 0] else 1), 2)
    with raises_usage_error("some masks are 0/1 and others 0/255"):
        load_data(root)


def test_in_class_id_masks_255_is_ignored(tmp_path):
    values = np.array([0, 1, 15, 255])
    root = create_segmentation_directory(tmp_path / "dataset", lambda mask: create_palette_mask(values[mask]), 4)
    data = load_data(root)
    assert data.classes.values == [0, 1, 15]
    assert np.array_equal(get_first_mask(data), np.array([0, 1, 2, IGNORE])[create_striped_mask(0, 4)])


def test_gray_level_masks_need_a_class_file(tmp_path):
    root = create_segmentation_directory(tmp_path / "dataset", lambda mask: np.array([0, 128, 255], np.uint8)[mask])
    with raises_usage_error("gray levels.*classes.txt"):
        load_data(root)
    (root / "classes.txt").write_text("a 0\nb 128\nc 255")
    assert np.array_equal(get_first_mask(load_data(root)), create_striped_mask(0))


@pytest.mark.parametrize(
    ("encode_mask", "value"),
    [
        (lambda mask: mask, "1"),
        (lambda mask: mask, "1,1,1"),
        (lambda mask: COLORS[mask], "10,200,30"),
        (lambda mask: create_palette_mask(mask, COLORS.tobytes()), "10,200,30"),
        (lambda mask: np.array([[0, 0, 255], [255, 255, 255], [9, 0, 0]], np.uint8)[mask], "255"),
    ],
)
def test_the_ignore_flag_excludes_a_mask_value(tmp_path, encode_mask, value):
    data = load_data(create_segmentation_directory(tmp_path / "dataset", encode_mask), "--ignore", value)
    assert np.array_equal(get_first_mask(data), np.array([0, IGNORE, 1])[create_striped_mask(0)])


def test_a_class_file_of_colors_sets_the_class_order(tmp_path):
    root = create_segmentation_directory(tmp_path / "dataset", lambda mask: create_palette_mask(mask, COLORS.tobytes()))
    (root / "classes.txt").write_text("white 255 255 255\ngreen (10, 200, 30)\nblack 0,0,0")
    assert np.array_equal(get_first_mask(load_data(root)), 2 - create_striped_mask(0))


@pytest.mark.parametrize(
    "text",
    [
        "train1\nv1.2 é",
        "\ufefftrain1\r\n\r\nv1.2 é\r\n",
        "train\\images\\train1.png\nv1.2 e\u0301.PNG",
        "images/train1.png masks/train1.png\nimages/v1.2 é.png masks/v1.2 é.png\ntrain1",
    ],
)
def test_split_file_format_variants_are_parsed(dataset_directory, tmp_path, text):
    for subdirectory in ("images", "masks"):
        (dataset_directory / "train" / subdirectory / "train0.png").rename(
            dataset_directory / "train" / subdirectory / "v1.2 é.png"
        )
    (tmp_path / "split.txt").write_bytes(text.encode())
    assert [example.name for example in load_data(dataset_directory, "--split split.txt").labeled] == [
        "train1",
        "v1.2 é",
    ]


def test_hidden_files_unusual_names_subdirectories_and_symlinks_do_not_change_the_batch(dataset_directory, tmp_path):
    expected, images = get_training_batch(load_data(dataset_directory)), dataset_directory / "train/images"
    for name in (".DS_Store", "._train0.png", "Thumbs.db", "README.md"):
        (images / name).write_text("not an image")
    save_image(create_random_image(0), images / ".ipynb_checkpoints/train0.png")
    (images / "train1.png").rename(images / "train1.PNG")
    (images / "loop").symlink_to(images)
    for subdirectory in ("images", "masks"):
        (tmp_path / subdirectory).mkdir()
        (dataset_directory / "train" / subdirectory / "train5.png").rename(tmp_path / subdirectory / "猫 v1.2.png")
        (dataset_directory / "train" / subdirectory / "z").symlink_to(tmp_path / subdirectory)
    assert all(map(torch.equal, expected, get_training_batch(load_data(dataset_directory))))


def create_interpolated_mask(mask):
    return Image.fromarray(mask[::4, ::4] * 100).resize(mask.shape[::-1], Image.Resampling.BILINEAR)


def save_truncated_jpeg(path):
    buffer = io.BytesIO()
    Image.fromarray(create_random_image(0, 200, 200)).save(buffer, "JPEG")
    path.write_bytes(buffer.getvalue()[:9000])


CORRUPTIONS = {
    "orphan.png has no image": lambda root: save_image(create_striped_mask(0), root / "train/masks/orphan.png"),
    "same stem": lambda root: save_image(create_random_image(0), root / "train/images/train0.jpg"),
    "unlabeled has no images": lambda root: (root / "unlabeled").mkdir(),
    "val0.png has no mask": lambda root: (root / "val/masks/val0.png").unlink(),
    "val0.png has class 3, but no training": lambda root: save_image(
        create_striped_mask(0, 4), root / "val/masks/val0.png"
    ),
    r"train0.png is \(20, 40\) but its image": lambda root: save_image(
        create_striped_mask(0, width=20), root / "train/masks/train0.png"
    ),
    "train0.png is lossy": lambda root: save_image(
        create_striped_mask(0), root / "train/masks/train0.png", format="JPEG"
    ),
    "train0.png looks lossy": lambda root: save_image(
        create_interpolated_mask(create_striped_mask(0)), root / "train/masks/train0.png"
    ),
    "truncated.jpg is corrupt": lambda root: save_truncated_jpeg(root / "train/images/truncated.jpg"),
    "text.png is corrupt or not an image": lambda root: (root / "train/images/text.png").write_text("no"),
    "huge.png has 9000 x 9000 pixels": lambda root: save_image(
        Image.new("1", (9000, 9000)), root / "train/images/huge.png"
    ),
    "palettes differ": lambda root: [
        save_image(
            create_palette_mask(create_striped_mask(0), [9 + index, 0, 0] * 3), root / f"train/masks/train{index}.png"
        )
        for index in (0, 1)
    ],
}


@pytest.mark.parametrize("message", CORRUPTIONS)
def test_an_invalid_file_is_rejected_by_name_before_any_output_is_written(dataset_directory, tmp_path, message):
    CORRUPTIONS[message](dataset_directory)
    with raises_usage_error(message) as error:
        train_script(dual_teacher, dataset_directory)
    assert str(error.value).count("\n") <= 1
    assert not (tmp_path / "runs").exists()


def test_too_many_classes_are_rejected(dataset_directory):
    (dataset_directory / "classes.txt").write_text("\n".join(f"c{index}" for index in range(300)))
    with raises_usage_error("300 classes; segmentation requires 2 to 255"):
        load_data(dataset_directory)


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [
        ("L", "png"),
        ("P", "png"),
        ("RGBA", "png"),
        ("LA", "png"),
        ("CMYK", "tif"),
        ("RGB", "bmp"),
        ("RGB", "webp"),
    ],
)
def test_images_in_any_mode_become_the_same_rgb(tmp_path, mode, suffix):
    expected = create_random_image(0)[..., 0]
    save_image(Image.fromarray(expected).convert(mode), tmp_path / f"a.{suffix}", lossless=True)
    assert np.array_equal(read_image(tmp_path / f"a.{suffix}", (56, 40), None), expected[..., None].repeat(3, 2))


@pytest.mark.parametrize(("maximum", "white"), [(60000, 65535), (4000, 4095)])
def test_16_bit_images_share_one_intensity_range(dataset_directory, maximum, white):
    ramp = np.linspace(1000, maximum, 56).astype(np.uint16)[None].repeat(40, 0)
    save_image(ramp, dataset_directory / "train/images/train0.png")
    save_image(ramp // 20, dataset_directory / "train/images/train1.png")
    expected = np.stack([ramp, ramp // 20]) / white * 255
    assert np.abs(get_training_batch(load_data(dataset_directory)).images[:2, ..., 1].numpy() - expected).max() < 0.501


def test_exif_orientation_applies_to_a_nearly_square_image(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    save_image(create_random_image(0, 498, 500), tmp_path / "a.jpg", exif=exif)
    assert open_image(tmp_path / "a.jpg", 1)[1] == (498, 500)


def test_an_image_outside_the_class_directories_is_rejected(tmp_path):
    save_image(create_random_image(0), create_classification_directory(tmp_path / "dataset") / "train/stray.jpg")
    with raises_usage_error("stray.jpg is not in a class directory"):
        load_data(tmp_path / "dataset")


@pytest.mark.parametrize("suffix", ["png", "tif", "jpg"])
def test_exif_orientation_is_applied(dataset_directory, suffix):
    upright = np.tile(create_striped_mask(0)[..., None] * 100, 3)
    exif = Image.Exif()
    exif[0x0112] = 6  # Orientation: rotate 90° clockwise
    (dataset_directory / "train/images/train0.png").unlink()
    save_image(np.rot90(upright), dataset_directory / f"train/images/train0.{suffix}", exif=exif)
    decoded = get_training_batch(load_data(dataset_directory)).images[0].numpy()
    tolerance = 2 if suffix == "jpg" else 1e-9
    assert np.abs(decoded - upright.astype(int)).mean() < tolerance


@parametrize_scripts
def test_training_accepts_mixed_image_sizes_and_one_label(tmp_path, script):
    root = create_segmentation_directory(tmp_path / "dataset", splits=[("train", 1), ("val", 1)])
    for index, size in enumerate([(65, 97), (9, 5), (120, 33)]):
        save_image(
            create_random_image(index, *size), root / f"{'unlabeled/deep' if index else 'train/images'}/{index}.jpg"
        )
    run = train_script(script, root, "--batch-size 2 --labeled-ratio 1")
    assert (len(run.data.labeled), len(run.data.unlabeled)) == (1, 3)
    assert run.history.rows[-1]["supervised"] > 0


@parametrize_scripts
def test_training_accepts_class_directories_without_unlabeled_images(tmp_path, script):
    run = train_script(script, create_classification_directory(tmp_path / "dataset"))
    assert run.data.classes.names == ["cat", "dog"]
    assert not run.data.unlabeled
    assert get_training_batch(run.data).labels.tolist() == [0] * 5 + [1] * 5
    assert run.history.rows[-1]["supervised"] > 0


def test_a_class_directory_only_in_val_is_rejected(tmp_path):
    save_image(create_random_image(0), create_classification_directory(tmp_path / "dataset") / "val/fox/0.png")
    with raises_usage_error("fox is not one of the training classes"):
        load_data(tmp_path / "dataset")


def test_without_val_a_seeded_subset_is_held_out(tmp_path, capsys):
    root = create_classification_directory(tmp_path / "dataset", splits=[("train", 10)])
    subset, full, other_seed = load_data(root, "--labeled 4"), load_data(root), load_data(root, "--seed 1")
    holdouts = [{example.name for example in data.val} for data in (subset, full, other_seed)]
    assert holdouts[0] == holdouts[1] != holdouts[2]
    assert sorted(example.label for example in subset.val) == [0, 0, 1, 1]
    assert not holdouts[0] & {example.name for example in subset.labeled + subset.unlabeled}
    assert "holding out 4" in capsys.readouterr().out


def test_copies_of_validation_images_are_excluded_from_training(dataset_directory):
    (dataset_directory / "unlabeled").symlink_to(dataset_directory / "val/images")
    (dataset_directory / "train/images/train0.png").write_bytes(
        (dataset_directory / "val/images/val0.png").read_bytes()
    )
    data = load_data(dataset_directory)
    assert len(data.labeled) == 5
    assert not data.unlabeled


@pytest.mark.parametrize(("crop", "expected_side"), [(80, 80), (320, 96)])
def test_the_ensemble_buffer_of_a_small_data_set_has_the_crops_resolution(crop, expected_side):
    data = mock.Mock(image_count=1000, device="meta", config=mock.Mock(crop=crop))
    assert common.create_ensemble_buffer(data, 4).shape == (1000, 4, expected_side, expected_side)


def test_the_ensemble_buffer_stays_within_its_memory_limit_for_a_large_data_set():
    data = mock.Mock(image_count=100_000, device="meta", config=mock.Mock(crop=320))
    buffer = common.create_ensemble_buffer(data, 150)
    assert buffer.nbytes <= 2**29
    assert buffer.shape[2] >= 4
