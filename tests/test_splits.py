"""The holdout is reproducible, and never overlaps the training images."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import dual_teacher
import pi_model

from .helpers import (
    create_classification_directory,
    create_random_image,
    create_segmentation_directory,
    create_striped_mask,
    get_names,
    load_data,
    raises_usage_error,
    save_image,
    train_script,
)


@pytest.fixture(params=["segmentation", "classification"])
def train_only_directory(request, tmp_path):
    if request.param == "segmentation":
        return create_segmentation_directory(tmp_path / "dataset", splits=[("train", 30)])
    return create_classification_directory(tmp_path / "dataset", splits=[("train", 15)])


def get_split_names(data):
    return get_names(data.labeled), get_names(data.val)


def test_unlabeled_images_do_not_change_the_split(train_only_directory):
    expected = get_split_names(load_data(train_only_directory, "--labeled 6"))
    for index in range(5):
        save_image(create_random_image(900 + index), train_only_directory / f"unlabeled/{index}.png")
        save_image(create_random_image(800 + index), Path(f"external/{index}.png"))
    assert get_split_names(load_data(train_only_directory, "--labeled 6")) == expected
    assert get_split_names(load_data(train_only_directory, "--labeled 6 --unlabeled external")) == expected
    assert get_split_names(load_data(train_only_directory, "--labeled 6 --seed 1")) != expected


@pytest.mark.parametrize("seed", range(4))
def test_one_more_labeled_image_replaces_at_most_one_example_per_list(train_only_directory, seed):
    before = get_split_names(load_data(train_only_directory, f"--labeled 10 --seed {seed}"))
    if (train_only_directory / "train/cat").exists():
        save_image(create_random_image(900), train_only_directory / "train/cat/added.png")
    else:
        save_image(create_random_image(900), train_only_directory / "train/images/added.png")
        save_image(create_striped_mask(0), train_only_directory / "train/masks/added.png")
    after = get_split_names(load_data(train_only_directory, f"--labeled 10 --seed {seed}"))
    assert all(len(old - new) <= 1 for old, new in zip(before, after, strict=True))


def test_a_runs_labeled_list_reproduces_its_split_with_any_seed(train_only_directory):
    # A name may start with "#", like a comment in the list.
    for index, path in enumerate(sorted(train_only_directory.rglob("*1.png"))):
        path.rename(path.with_name(f"#{path.name}" if "train1" in path.name or index % 2 else f"# {path.name}"))
    for path in train_only_directory.glob("train/*/# train*"):
        path.rename(path.with_name(path.name.replace(" ", "")))

    run = train_script(pi_model, train_only_directory, "--out run")
    assert any("#" in name for name in get_names(run.data.labeled))
    assert set(Path("run/validation.txt").read_text().splitlines()) == get_names(run.data.val)
    data = load_data(train_only_directory, "--split run/labeled.txt --seed 9")
    assert get_split_names(data) == get_split_names(run.data)


def test_the_holdout_is_sampled_from_images_outside_a_custom_split_file(train_only_directory):
    listed = sorted(get_names(load_data(train_only_directory, "--labeled 4").labeled))
    Path("custom.txt").write_text("# my list\n" + "\n".join(listed))
    data = load_data(train_only_directory, "--split custom.txt")
    assert sorted(get_names(data.labeled)) == listed
    assert (len(data.val), len(data.unlabeled)) == (6, 20)


def test_the_holdout_excludes_the_training_images_of_every_earlier_run(train_only_directory):
    first = train_script(pi_model, train_only_directory, "--labeled 6 --out first")
    second = train_script(dual_teacher, train_only_directory, "--weights first --seed 1 --out second")
    third = load_data(shutil.copytree(train_only_directory, "copy"), "--weights second --seed 2")
    assert get_names(first.data.val) == get_names(second.data.val) == get_names(third.val)


def test_a_validation_image_that_the_pretraining_run_trained_on_is_rejected(dataset_directory):
    train_script(pi_model, dataset_directory, "--out first")
    for subdirectory in ("images", "masks"):
        (dataset_directory / f"train/{subdirectory}/train0.png").rename(
            dataset_directory / f"val/{subdirectory}/moved.png"
        )
    with raises_usage_error("was trained on .*moved.png"):
        load_data(dataset_directory, "--weights first")


@pytest.mark.parametrize("seed", range(3))
def test_a_rare_class_is_held_out_too(tmp_path, seed):
    root = create_classification_directory(tmp_path / "classification", class_names=["common"], splits=[("train", 40)])
    for index in range(4):
        save_image(create_random_image(700 + index), root / f"train/rare/{index}.png")
    data = load_data(root, f"--seed {seed}")
    assert np.bincount([example.label for example in data.val]).tolist() == [8, 1]

    root = create_segmentation_directory(tmp_path / "segmentation", class_count=2, splits=[("train", 40)])
    for index in range(2):
        save_image(create_striped_mask(index, class_count=3), root / f"train/masks/train{index}.png")
    data = load_data(root, f"--seed {seed}")
    assert len(data.val) == 8
    assert len(get_names(data.val) & {"train0", "train1"}) == 1


@pytest.mark.parametrize("root", ["mine", "copy"])
def test_a_data_set_root_as_unlabeled_directory_gives_only_its_training_images(dataset_directory, root):
    shutil.copytree(dataset_directory, "copy")
    train_script(pi_model, dataset_directory, "--out", Path(root, "run"))
    data = load_data(dataset_directory, "--unlabeled", root)
    assert get_names(data.unlabeled) == {f"train/images/train{index}" for index in range(6)}
