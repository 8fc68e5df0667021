"""Images of one source stay on one side of the validation split."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import mean_teacher
from common import Example
from plumbing.data import sources
from tools import predict

from .helpers import (
    assert_same_checkpoint,
    create_random_image,
    create_striped_mask,
    get_names,
    interrupt_training,
    load_data,
    raises_usage_error,
    record_calls,
    resume_run,
    save_image,
    train_script,
)


def create_scene(seed, side=96):
    """A smooth image, as a photograph is."""
    return Image.fromarray(create_random_image(seed, 5, 5)).resize((side, side), Image.Resampling.BICUBIC)


def create_frame(scene, index):
    """The scene, moved by a pixel per frame and with its own noise."""
    pixels = np.asarray(create_scene(scene, 112))[:96, index : index + 96]
    noise = np.random.default_rng([scene, index]).normal(0, 4, pixels.shape)
    return (pixels + noise).clip(0, 255).astype(np.uint8)


def save_pair(image, directory, name):
    save_image(image, directory / "images" / f"{name}.png")
    save_image(create_striped_mask(0, 2, 96, 96), directory / "masks" / f"{name}.png")


def create_patients(root, patient_count=5):
    """A subdirectory for each patient, whose slices are not alike."""
    for patient, index in np.ndindex(patient_count, 4):
        save_pair(create_scene([patient, index]), root / "train", f"p{patient}/{index}")
    return root


def create_frames(root):
    for scene, index in np.ndindex(5, 4):
        save_pair(create_frame(scene, index), root / "train", f"p{scene}_{index}")
    return root


def create_roboflow_export(root):
    for original, index in np.ndindex(5, 4):
        save_pair(create_scene([original, index]), root / "train", f"p{original}_jpg.rf.{index:032x}")
    return root


def get_sources(examples):
    return {example.name.removeprefix("unlabeled/")[:2] for example in examples}


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("create_directory", [create_patients, create_frames, create_roboflow_export])
def test_the_holdout_is_a_whole_source(tmp_path, create_directory, seed):
    data = load_data(create_directory(tmp_path / "d"), "--seed", seed)
    assert (len(data.val), len(get_sources(data.val)), len(data.labeled)) == (4, 1, 16)


def test_the_holdout_for_a_split_file_shares_no_patient_with_it(tmp_path):
    root = create_patients(tmp_path / "d")
    Path("split.txt").write_text("p0/0\np1/0\np2/0\np3/0")
    data = load_data(root, "--split split.txt")
    assert get_names(data.val) == {f"p4/{index}" for index in range(4)}
    assert len(data.unlabeled) == 12


def test_unlabeled_slices_of_the_held_out_patient_are_excluded_also_after_resuming(tmp_path):
    root = create_patients(tmp_path / "d")
    for patient in range(5):
        save_image(create_scene([patient, 9]), root / f"unlabeled/p{patient}/9.png")
    data = train_script(mean_teacher, root, "--out complete").data
    assert len(data.unlabeled) == 4 and get_sources(data.unlabeled).isdisjoint(get_sources(data.val))
    interrupt_training(mean_teacher, root, "--out resumed", step=4)
    resume_run(mean_teacher, "resumed")
    assert_same_checkpoint("complete", "resumed")


def test_a_blank_slice_in_every_patient_does_not_merge_them(tmp_path):
    root = create_patients(tmp_path / "d")
    for patient in range(5):
        save_pair(np.zeros((96, 96), np.uint8), root / "train", f"p{patient}/blank")
    data = load_data(root)
    assert (len(data.val), len(get_sources(data.val)), len(data.labeled)) == (5, 1, 16)


def test_a_patient_stays_together_across_classes(tmp_path):
    for label, patient, index in np.ndindex(2, 5, 2):
        save_image(create_scene([label, patient, index]), tmp_path / f"d/train/class{label}/p{patient}/{index}.png")
    val = load_data(tmp_path / "d").val
    assert len(val) == 4 and len({example.subdirectory for example in val}) == 1


def test_classes_may_reuse_a_roboflow_name(tmp_path):
    for label, index in np.ndindex(2, 4):
        subset = "val" if index == label else "train"
        save_image(create_scene([label, index]), tmp_path / f"d/{subset}/class{label}/{index}_jpg.rf.abc.jpg")
    assert len(load_data(tmp_path / "d").labeled) == 6


def test_subdirectories_that_both_subsets_have_are_categories(tmp_path, capsys):
    root = create_patients(tmp_path / "d", patient_count=2)
    for patient in range(2):
        save_pair(create_scene([patient, 9]), root / "val", f"p{patient}/9")
    assert len(load_data(root).labeled) == 8
    assert "shares its subdirectories" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "side", "options"),
    [("a.png", 96, dict(compress_level=0)), ("a.jpg", 96, dict(quality=40)), ("a.webp", 48, {}), ("a.avif", 200, {})],
)
def test_a_validation_image_in_another_encoding_is_excluded(tmp_path, capsys, name, side, options):
    root = create_patients(tmp_path / "d", patient_count=2)
    save_pair(create_scene(99), root / "val", "original")
    save_image(create_scene(99).resize((side, side)), root / "unlabeled" / name, **options)
    save_image(create_scene(98).resize((side, side)), root / "unlabeled" / f"other-{name}", **options)
    assert get_names(load_data(root).unlabeled) == {"unlabeled/other-a"}
    assert "Excluding 1 " in capsys.readouterr().out
    assert len(load_data(root, "--no-group-sources").unlabeled) == 2


def test_small_objects_on_one_background_are_not_duplicates(tmp_path):
    for index in range(12):
        image = np.array(create_scene(0))
        image[8 * index : 8 * index + 5, 40:45] = 255
        save_pair(image, tmp_path / "d" / ("val" if index % 3 == 0 else "train"), str(index))
    assert len(load_data(tmp_path / "d").labeled) == 8


def test_a_square_at_nearby_positions_on_noise_is_not_a_chain_of_duplicates(tmp_path):
    for index, (row, column) in enumerate(np.ndindex(2, 24)):
        image = create_random_image(index, 320, 64) // 4 + 80
        image[10:38, column : column + 28] = 255 * row
        save_image(image, tmp_path / "d" / ("train" if column % 4 else "val") / str(row) / f"{column}.png")
    assert len(load_data(tmp_path / "d").labeled) == 36


def test_the_search_finds_every_copy_with_a_linear_number_of_comparisons():
    rng = np.random.default_rng(0)
    originals = rng.integers(8, 248, (1500, 768))
    thumbnails = np.vstack([originals, originals + rng.integers(-8, 9, originals.shape)]).astype(np.uint8)
    examples = [Example(str(index), Path(), thumbnail=row.tobytes()) for index, row in enumerate(thumbnails)]
    with record_calls(sources, "link_leaf") as calls:
        origins = sources.find_origins(examples, group_sources=True)
    clusters = [origins[example].cluster for example in examples]
    assert clusters[:1500] == clusters[1500:] and len(set(clusters)) == 1500
    assert sum(len(call.thumbnails) ** 2 for call in calls) <= 3000 * sources.LEAF_SIZE * sources.TREE_COUNT


def test_components_follow_chains():
    edges = torch.tensor([[5, 4, 3, 2], [4, 3, 1, 6]])
    assert sources.find_components(7, edges).tolist() == [0, 1, 2, 1, 1, 1, 2]


def test_predict_does_not_score_what_the_run_trained_on(tmp_path, capsys):
    root = create_frames(tmp_path / "d")
    trained_scene = int(train_script(mean_teacher, root, "--out run").data.labeled[0].name[1])
    save_pair(create_frame(trained_scene, 4), Path("test"), "next-frame")
    save_pair(create_scene(99), Path("test"), "new")
    shutil.rmtree(root)
    predict.main(["run", "test"])
    assert "Not scoring 1 images" in capsys.readouterr().out
    assert json.loads(Path("run/scores-test.json").read_text())["images"] == 1

    Path("test/masks/new.png").unlink()
    predict.main(["run", "test"])
    assert "trained on all these images" in capsys.readouterr().out
    assert json.loads(Path("run/scores-test.json").read_text())["trained_on"]


def test_a_class_of_nearly_identical_images_names_the_flag(tmp_path):
    for subset, index in [("train", 0), ("train", 1), ("val", 2)]:
        save_image(create_frame(0, index), tmp_path / f"d/{subset}/intact/{index}.png")
        save_image(create_scene(index + 1), tmp_path / f"d/{subset}/defective/{index}.png")
    with raises_usage_error("--no-group-sources"):
        load_data(tmp_path / "d")
    assert len(load_data(tmp_path / "d", "--no-group-sources").labeled) == 4
