"""Directory layouts and class files as annotation tools export them."""

import numpy as np
import pytest
import torch
from PIL import Image

from plumbing.data.layouts import find_subset

from .helpers import (
    create_classification_directory,
    create_random_image,
    create_segmentation_directory,
    create_striped_mask,
    get_names,
    get_training_batch,
    load_data,
    raises_usage_error,
    save_image,
)

COLORS = np.array([[0, 0, 0], [10, 200, 30], [250, 50, 83]], np.uint8)


def create_layout(root, image_pattern, mask_pattern, splits=("train", "val"), encode_mask=lambda mask: mask):
    """The files of `create_segmentation_directory`, at the paths that the two patterns give."""
    for split_index, (split, image_count) in enumerate(zip(splits, (6, 2), strict=False)):
        for index in range(image_count):
            image = create_random_image(100 * split_index + index)
            save_image(image, root / image_pattern.format(split=split, index=index), format="PNG")
            save_image(encode_mask(create_striped_mask(index)), root / mask_pattern.format(split=split, index=index))
    return root


@pytest.mark.parametrize(
    ("image_pattern", "mask_pattern", "splits"),
    [
        ("{split}/images/{index}.png", "{split}/masks/{index}_mask.png", ("train", "valid")),
        ("{split}/image/{index}.png", "{split}/label/{index}.png", ("train", "validation")),
        ("{split}/IMGS/{index}.jfif", "{split}/Labels/{index}L.gif", ("Train", "Val")),
        ("{split}/img/{index}_sat.png", "{split}/ann/{index}_truth.png", ("training", "val")),
        ("{split}/images/{index}.png", "{split}/masks/{index}.png.png", ("train", "val")),
        ("{split}/{index}.jpg", "{split}/{index}_mask.png", ("train", "valid")),
        ("{split}/images/{index}.png", "{split}/images/{index}-mask.png", ("train", "val")),
        ("images/{split}/{index}.png", "annotations/{split}/{index}.png", ("training", "validation")),
    ],
)
def test_alternative_layouts_give_the_same_batches_as_the_standard_one(
    dataset_directory, tmp_path, capsys, image_pattern, mask_pattern, splits
):
    expected = load_data(dataset_directory)
    actual = load_data(create_layout(tmp_path / "dataset", image_pattern, mask_pattern, splits))
    assert all(map(torch.equal, get_training_batch(expected), get_training_batch(actual)))
    assert all(map(torch.equal, expected.val_batches[0], actual.val_batches[0]))
    assert "not used" not in capsys.readouterr().out


def test_images_and_masks_need_no_train_directory(tmp_path):
    data = load_data(create_layout(tmp_path / "dataset", "images/{index}.png", "masks/{index}.png", splits=["train"]))
    assert (len(data.labeled), len(data.val), len(data.classes.names)) == (5, 1, 3)


@pytest.mark.parametrize("relative_path", ["unlabelled", "Unlabeled", "train/unlabeled"])
@pytest.mark.parametrize("create_directory", [create_segmentation_directory, create_classification_directory])
def test_alternative_names_of_the_unlabeled_directory_are_recognized(tmp_path, create_directory, relative_path):
    expected = load_data(create_directory(tmp_path / "dataset"))
    save_image(create_random_image(77), tmp_path / "dataset" / relative_path / "a.png")
    data = load_data(tmp_path / "dataset")
    assert get_names(data.unlabeled) == {f"{relative_path}/a"}
    assert data.classes == expected.classes


def test_class_directories_may_be_named_background_or_mask(tmp_path):
    data = load_data(
        create_classification_directory(tmp_path / "dataset", class_names=("__background__", "mask", "no_mask"))
    )
    assert data.classes.names == ["__background__", "mask", "no_mask"]
    assert len(data.labeled) == 15


def test_unused_images_are_reported(dataset_directory, capsys):
    for name in ("test/images/a.png", "test/images/b.png", "train/depth/train0.png"):
        save_image(create_random_image(5), dataset_directory / name)
    (dataset_directory / "val/phone.heic").write_bytes(b"")
    load_data(dataset_directory)
    (line,) = [line for line in capsys.readouterr().out.splitlines() if line.startswith("Images not used")]
    assert all(text in line for text in (f"2 in {dataset_directory / 'test/images'}", "depth/train0.png", "phone.heic"))


def test_image_and_mask_directories_with_unknown_names_are_not_read_as_classes(tmp_path):
    with raises_usage_error("truth looks like the masks of .*photos"):
        load_data(create_layout(tmp_path / "dataset", "{split}/photos/{index}.png", "{split}/truth/{index}.png"))


@pytest.mark.parametrize(
    ("file_name", "text", "encode_mask"),
    [
        ("train/_classes.csv", "Pixel Value, Class\n0, background\n1, cat\n2, hot dog", lambda mask: mask),
        (
            "labelmap.txt",
            "# label:color_rgb:parts:actions\nbackground:0,0,0::\ncat:10,200,30::\nhot dog:250,50,83:bun:\n",
            lambda mask: COLORS[mask],
        ),
        ("labelmap.txt", "background:0,0,0::\ncat:10,200,30::\nhot dog:250,50,83::\n", lambda mask: mask),
        ("class_dict.csv", "name,r,g,b\nbackground,0,0,0\ncat,10,200,30\nhot dog,250,50,83", lambda mask: COLORS[mask]),
        (
            "class_dict.csv",
            "name, r, g, b\nbackground, 0, 0, 0\ncat, 10, 200, 30\nhot dog, 250, 50, 83",
            lambda mask: COLORS[mask],
        ),
    ],
)
def test_class_files_from_annotation_tools_are_parsed(tmp_path, file_name, text, encode_mask):
    root = create_layout(
        tmp_path / "dataset", "{split}/{index}.jpg", "{split}/{index}_mask.png", encode_mask=encode_mask
    )
    (root / file_name).write_text(text)
    data = load_data(root)
    assert data.classes.names == ["background", "cat", "hot dog"]
    assert np.array_equal(get_training_batch(data).labels[0], create_striped_mask(0))


@pytest.mark.parametrize("json_path", ["train/0.json", "train/_annotations.coco.json", "0.json"])
def test_json_labels_are_rejected_with_the_cause(tmp_path, json_path):
    save_image(create_random_image(0), (tmp_path / "dataset" / json_path).with_name("0.jpg"))
    (tmp_path / "dataset" / json_path).write_text("{}")
    with raises_usage_error("labels as JSON.*Export them as PNG masks"):
        load_data(tmp_path / "dataset")


def test_one_large_image_does_not_enlarge_every_batch(dataset_directory):
    save_image(Image.new("RGB", (3000, 3000), "red"), dataset_directory / "unlabeled/large.jpg")
    assert get_training_batch(load_data(dataset_directory)).images.shape[1:3] == (112, 112)


def test_a_masks_directory_among_others_is_not_read_as_a_class(tmp_path):
    root = create_layout(tmp_path / "dataset", "{split}/rgb/img_{index}.png", "{split}/masks/mask_{index}.png")
    save_image(create_random_image(1), root / "train/depth/0.png")
    with raises_usage_error("masks looks like the masks of"):
        load_data(root)


def test_one_of_several_classes_may_be_named_image(tmp_path):
    root = create_classification_directory(tmp_path / "dataset", class_names=("image", "table", "text"))
    assert load_data(root).classes.names[0] == "image"


def test_one_image_with_a_mask_suffix_is_not_read_as_a_mask(tmp_path):
    for name in ("b", "bottle_label"):
        save_image(create_random_image(0), tmp_path / f"dataset/{name}.jpg")
    assert find_subset(tmp_path / "dataset").masks is None


def test_small_unlabeled_images_do_not_downscale_the_labeled_ones(dataset_directory):
    for index in range(20):
        save_image(create_random_image(index, 8, 8), dataset_directory / f"unlabeled/{index}.png")
    assert get_training_batch(load_data(dataset_directory)).sizes[0].tolist() == [56, 40]


def test_gif_masks_with_different_palettes_need_colors_in_the_class_file(tmp_path):
    root = create_layout(
        tmp_path / "dataset",
        "{split}/images/{index}.png",
        "{split}/masks/{index}.gif",
        encode_mask=lambda mask: COLORS[mask],
    )
    save_image(COLORS[2 * create_striped_mask(0, class_count=2)], root / "train/masks/0.gif")
    (root / "classes.txt").write_text("ground\ncat\ndog")
    with raises_usage_error("palettes differ.*R G B"):
        load_data(root)
    (root / "classes.txt").write_text("ground 0 0 0\ncat 10 200 30\ndog 250 50 83")
    assert np.array_equal(get_training_batch(load_data(root)).labels[0], 2 * create_striped_mask(0, class_count=2))
