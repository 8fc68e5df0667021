"""Large images: the inferred scale, tiles, and prediction in windows."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import common
import dual_teacher
import temporal_ensembling
from common import Batch
from plumbing.data import loading
from plumbing.models import windows
from tools import predict

from .helpers import (
    assert_same_checkpoint,
    create_classification_directory,
    create_random_image,
    interrupt_training,
    load_data,
    raises_usage_error,
    record_calls,
    resume_run,
    save_image,
    train_script,
)


def create_directory(root, create_mask, labeled_count=2, unlabeled_count=1):
    """Red encodes the mask; green and blue are noise in blocks of 20 pixels."""
    names = [f"train/{index}" for index in range(labeled_count + unlabeled_count)] + ["val/0"]
    for index, name in enumerate(names):
        mask = create_mask(index).astype(np.uint8)
        noise = Image.fromarray(create_random_image(index, 20, 20)).resize(mask.shape[::-1], Image.Resampling.NEAREST)
        image = np.dstack([255 * mask, np.asarray(noise)[..., 1:]])
        subset, stem = name.split("/")
        save_image(image, root / subset / "images" / f"{stem}.png", compress_level=1)
        if index < labeled_count or subset == "val":
            save_image(mask, root / subset / "masks" / f"{stem}.png")
    return root


def create_stripes(width, height=200, length=1600):
    """A function from an index to a mask with vertical stripes of that width."""
    return lambda index: np.tile((np.arange(length) + 7 * index) % 400 < width, (height, 1))


@pytest.mark.parametrize(("stripe_width", "expected_size"), [(3, 1600), (8, 800), (100, 640)])
def test_images_are_downscaled_only_until_a_class_is_four_pixels_wide(tmp_path, stripe_width, expected_size):
    data = load_data(create_directory(tmp_path / "d", create_stripes(stripe_width)))
    assert min(data.config.size, 1600) == pytest.approx(expected_size, rel=0.15)


def test_a_recipes_size_is_a_minimum_and_the_flag_is_exact(tmp_path):
    root = create_directory(tmp_path / "d", create_stripes(3))
    assert load_data(root, "--small --weights none").config.size >= 1600
    assert load_data(root, "--size 200").config.size == 200


@pytest.mark.parametrize(
    ("stripe_width", "flags", "expected"),
    [(100, {}, (112, 4)), (8, {}, (168, 2)), (8, {"batch_size": 4}, (168, 4)), (8, {"crop": 112}, (112, 4))],
)
def test_small_takes_fewer_and_larger_crops_of_images_that_stay_large(tmp_path, stripe_width, flags, expected):
    pytest.importorskip("timm")
    root = create_directory(tmp_path / "d", create_stripes(stripe_width))
    config = common.load_data(dual_teacher.Config(dataset=str(root), small=True, **flags)).config
    assert (config.crop, config.batch_size) == expected


def test_hidden_masks_do_not_affect_the_size(tmp_path):
    root = create_directory(tmp_path / "d", lambda index: create_stripes(3 if index else 100)(index))
    Path("split.txt").write_text("0")
    assert load_data(root, "--split split.txt").config.size == 640


@pytest.mark.parametrize("is_cached", [True, False])
def test_a_batch_has_the_size_of_a_tile_and_aligned_labels(tmp_path, monkeypatch, is_cached):
    monkeypatch.setattr(loading, "MAX_CACHE_BYTES", 2**29 if is_cached else 0)
    data = load_data(create_directory(tmp_path / "d", create_stripes(3)), "--workers 2 --steps-per-epoch 10")
    batches = list(data.iterate_batches(0))
    assert {batch.images.shape for batch in batches} == {(8, 64, 64, 3)}
    images, labels, *_ = map(torch.cat, zip(*batches, strict=True))
    is_labeled = torch.arange(80) % 8 < 4
    assert labels[is_labeled].any() and torch.equal(images[is_labeled][..., 0] // 255, labels[is_labeled].byte())
    assert (labels[~is_labeled] == common.IGNORE).all()


def test_a_pass_over_the_tiles_decodes_each_image_once(tmp_path, monkeypatch):
    monkeypatch.setattr(loading, "MAX_CACHE_BYTES", 0)
    data = load_data(create_directory(tmp_path / "d", create_stripes(3, 64, 1280), unlabeled_count=6))
    assert len(data.pool_indices) == 6 * 20
    order = data.store.shuffle_indices(data.pool_indices, [0])
    with record_calls(loading, "read_image") as calls:
        indices = torch.cat([batch.indices for batch in data.store.iterate_batches(order.reshape(-1, 4))])
    assert sorted(indices.tolist()) == list(data.pool_indices)
    assert len(calls) == 6


def test_a_rare_class_is_in_many_labeled_tiles(tmp_path):
    def create_dot(index):
        mask = np.zeros((640, 1280))
        mask[300:303, 500:503] = 1
        return mask

    data = load_data(create_directory(tmp_path / "d", create_dot), "--supervised --steps-per-epoch 100")
    labels = torch.cat([batch.labels for batch in data.iterate_batches(0)])
    assert labels.flatten(1).any(1).float().mean() > 0.1  # 0.005 without oversampling


@pytest.mark.parametrize("script", [temporal_ensembling, dual_teacher])
def test_a_tiled_run_resumes_exactly(tmp_path, script):
    root = create_directory(tmp_path / "d", create_stripes(3, 64, 800))
    assert train_script(script, root, "--out complete").config.tile
    interrupt_training(script, root, "--out resumed", step=4)
    resume_run(script, "resumed")
    assert_same_checkpoint("complete", "resumed")


@pytest.mark.parametrize(
    ("input_shape", "output_shape"),
    [((13, 17), (13, 17)), ((13, 17), (700, 901)), ((700, 1500), (700, 1500)), ((650, 1300), (1001, 2003))],
)
def test_windows_equal_one_forward_pass_of_a_local_network(input_shape, output_shape):
    torch.manual_seed(0)
    convolution = torch.nn.Conv2d(3, 4, 5, padding=2).requires_grad_(False)
    images = torch.randint(256, (1, *input_shape, 3), dtype=torch.uint8)
    batch = Batch(images, torch.zeros(1, *output_shape), torch.zeros(1, 2), torch.zeros(1))
    shapes = []

    def predict_logits(batch):
        shapes.append(batch.images.shape[1:3])
        return 10 * convolution(common.to_float_images(batch.images))

    config = common.Settings(dataset="voc", size=2000, tile=64)
    classes, confidence = windows.predict_in_windows(predict_logits, batch, 4, config)
    assert max(map(max, shapes)) <= 640
    expected = common.resize_maps(predict_logits(batch), output_shape).softmax(1).max(1)
    torch.testing.assert_close(confidence.float(), expected.values, atol=2e-3, rtol=0)
    assert (classes == expected.indices).float().mean() > 0.999


def test_a_windows_logits_fit_in_512_mib_for_any_size_and_class_count():
    config = common.Settings(dataset="voc", size=8000, tile=0)
    assert all(4 * count * windows.get_window_side(count, config) ** 2 <= 2**29 for count in range(2, 256))


def test_a_mosaic_needs_a_size_and_then_keeps_its_scale(dataset_directory):
    train_script(dual_teacher, dataset_directory, "--out run")
    save_image(create_random_image(0, 100, 1400), Path("new/mosaic.png"))
    with raises_usage_error("mosaic.png.*same scale.*--size 1400.*field of view.*--size 56"):
        predict.main(["run", "new", "--out", "out"])
    with record_calls(common, "predict_logits") as calls:
        predict.main(["run", "new", "--out", "out", "--size", "1400"])
    assert [call.batch.images.shape[1:3] for call in calls] == [(100, 640)] * 3


def test_validation_mosaics_need_a_size(tmp_path):
    root = create_directory(tmp_path / "d", lambda index: create_stripes(20, 64, 900 if index == 3 else 64)(index))
    with raises_usage_error("--size 900.*--size 64"):
        load_data(root)
    assert next(iter(load_data(root, "--size 900").val_batches)).images.shape == (1, 64, 900, 3)


def test_classification_sees_the_whole_of_a_tall_image(tmp_path):
    root = create_classification_directory(tmp_path / "d")
    image = np.zeros((320, 64, 3), np.uint8)
    image[:20] = 255
    save_image(image, root / "train/cat/0.png")
    run = train_script(dual_teacher, root, "--out run")
    assert run.data.store.get_first(1).images[0, 0].min() == 255
    assert not json.loads(Path("run/config.json").read_text())["center_crop"]
    assert load_data(root, "--center-crop").store.get_first(1).images.max() == 0
