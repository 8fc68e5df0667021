"""Named data sets, splits, batches and decoding."""

import gzip
import hashlib
import pickle
import threading

import numpy as np
import pytest
import torch
from PIL import Image

import common
import dual_teacher
import mean_teacher
from common import IGNORE
from plumbing.data import datasets, loading

from .helpers import (
    assert_same_checkpoint,
    create_random_image,
    create_voc_directory,
    get_names,
    get_training_batch,
    load_data,
    parametrize_scripts,
    raises_usage_error,
    save_image,
    train_script,
)


def test_the_voc_pool_has_no_validation_image_and_no_label(tmp_path):
    create_voc_directory(tmp_path / "data")
    data = load_data("voc", "--labeled 5")
    assert (len(data.labeled), len(data.unlabeled), len(data.val)) == (5, 13, 3)
    assert not get_names(data.val) & get_names(data.labeled + data.unlabeled)
    assert (get_training_batch(data).labels[5:] == IGNORE).all()
    assert get_training_batch(data).labels[:5].unique().tolist() == [IGNORE, 0, 1, 2, 3, 4]


def test_a_split_is_seeded_and_covers_every_class(tmp_path):
    create_voc_directory(tmp_path / "data")
    splits = [get_names(load_data("voc", f"--labeled 4 --seed {seed}").labeled) for seed in (0, 0, 1, 2, 3)]
    assert splits[0] == splits[1]
    assert len(set(map(frozenset, splits))) > 2
    assert all({int(name[-2:]) % 4 for name in split} == {0, 1, 2, 3} for split in splits)


@pytest.mark.parametrize(("count", "message"), [(0, "1 or more"), (3, "from 4 .* to 12"), (13, "from 4 .* to 12")])
def test_an_invalid_labeled_count_is_rejected_with_the_valid_range(tmp_path, count, message):
    create_voc_directory(tmp_path / "data")
    with raises_usage_error(message):
        load_data("voc", f"--labeled {count}")


def test_a_split_file_that_lists_a_validation_image_is_rejected(tmp_path):
    create_voc_directory(tmp_path / "data")
    (tmp_path / "split.txt").write_text("2007_000001\n2007_000013\n")
    with raises_usage_error("2007_000013.*no such labeled training image"):
        load_data("voc", "--split split.txt")


def test_a_missing_voc_image_is_rejected(tmp_path):
    (create_voc_directory(tmp_path / "data") / "JPEGImages/2007_000018.jpg").unlink()
    with raises_usage_error("2007_000018.*Delete that directory"):
        load_data("voc", "--labeled 4")


@parametrize_scripts
def test_the_masks_of_unlabeled_images_do_not_affect_training(tmp_path, script):
    voc = create_voc_directory(tmp_path / "data")
    (tmp_path / "split.txt").write_text(
        "".join(f"JPEGImages/2007_00000{index}.jpg SegmentationClass/x.png\n" for index in range(4))
    )
    train_script(script, "voc", "--split split.txt --out a")
    for index in range(4, 12):
        save_image(np.full((40, 56), 7 * index, np.uint8), voc / f"SegmentationClass/2007_{index:06}.png")
    train_script(script, "voc", "--split split.txt --out b")
    assert_same_checkpoint("a", "b")


@parametrize_scripts
def test_the_baseline_uses_only_labeled_images_for_the_same_step_count(script):
    semi_supervised, baseline = (
        load_data("shapes-cls", "--steps-per-epoch 0", flag, script=script) for flag in ("", "--supervised")
    )
    assert get_names(semi_supervised.labeled) == get_names(baseline.labeled)
    assert len(list(semi_supervised.iterate_batches(0))) == len(batches := list(baseline.iterate_batches(0))) == 100
    assert all((batch.labels != IGNORE).all() for batch in batches)


def test_an_epoch_is_a_shuffled_pass_over_the_pool():
    data = load_data("shapes-cls", "--labeled 16 --labeled-ratio 1 --pool 0 --steps-per-epoch 16")
    first, second = (torch.stack([batch.indices for batch in data.iterate_batches(epoch)]) for epoch in (0, 1))
    assert sorted(first[:, 4:].flatten().tolist()) == list(range(16, 80)) == sorted(second[:, 4:].flatten().tolist())
    assert not torch.equal(first, second)
    assert first[:, :4].flatten().bincount().tolist() == [4] * 16


def test_caching_and_decoding_threads_do_not_affect_training(dataset_directory, monkeypatch):
    cached = train_script(dual_teacher, dataset_directory, "--labeled 2 --out cached")
    monkeypatch.setattr(loading, "MAX_CACHE_BYTES", 0)
    streamed = train_script(dual_teacher, dataset_directory, "--labeled 2 --out streamed --workers 2")
    assert cached.data.store.cached_batch is not None
    assert streamed.data.store.cached_batch is None
    assert_same_checkpoint("streamed", "cached")


def get_decoding_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("decode")]


@pytest.mark.parametrize("worker_count", [0, 1, 3])
def test_batches_are_the_same_for_any_worker_count(dataset_directory, monkeypatch, worker_count):
    flags = "--labeled 2 --steps-per-epoch 10"
    cached = load_data(dataset_directory, flags)
    monkeypatch.setattr(loading, "MAX_CACHE_BYTES", 0)
    streamed = load_data(dataset_directory, flags, f"--workers {worker_count}")
    for epoch in range(2):
        torch.testing.assert_close(list(streamed.iterate_batches(epoch)), list(cached.iterate_batches(epoch)))
        torch.testing.assert_close(list(streamed.val_batches), cached.val_batches)

    # Abandoning an epoch stops its threads.
    batches = streamed.iterate_batches(0)
    next(batches)
    assert bool(get_decoding_threads()) == (worker_count > 0)
    batches.close()
    assert not get_decoding_threads()


def test_prefetching_preserves_the_order_when_a_later_batch_is_decoded_first():
    second_decoded = threading.Event()

    def decode_out_of_order(index):
        if index == 0:
            assert second_decoded.wait(timeout=30)
        if index == 2:  # this starts only after index 1 has finished
            second_decoded.set()
        return index

    assert list(loading.prefetch_batches(decode_out_of_order, range(9), thread_count=2)) == list(range(9))


@pytest.mark.parametrize("worker_count", [0, 2])
def test_a_decoding_error_reaches_the_caller(dataset_directory, monkeypatch, worker_count):
    monkeypatch.setattr(loading, "MAX_CACHE_BYTES", 0)
    data = load_data(dataset_directory, f"--workers {worker_count}")
    (dataset_directory / "train/images/train3.png").write_text("overwritten during the run")
    with raises_usage_error("train3.png is corrupt"):
        list(data.iterate_batches(0))
    assert not get_decoding_threads()


def test_without_unlabeled_images_the_halves_of_a_batch_still_differ(dataset_directory):
    data = load_data(dataset_directory, "--labeled-ratio 1")
    assert data.labeled_fraction == 1
    assert not any(torch.equal(*batch.indices.split(4)) for batch in data.iterate_batches(0))


def test_cifar10_is_read_from_its_directory_stratified_and_whitened(tmp_path):
    root, rng = tmp_path / "data/cifar-10-batches-py", np.random.default_rng(0)
    root.mkdir(parents=True)
    for name in [*(f"data_batch_{index}" for index in range(1, 6)), "test_batch"]:
        rows = rng.integers(256, size=(20, 3072), dtype=np.uint8)
        (root / name).write_bytes(pickle.dumps({"data": rows, "labels": [*range(10)] * 2}))
    run = train_script(mean_teacher, "cifar10", "--labeled 30 --backbone convnet13 --crop 16 --epochs 1")
    assert np.bincount([example.label for example in run.data.labeled]).tolist() == [3] * 10
    assert run.data.val[0].image[1, 2].tolist() == rows[0, [34, 1058, 2082]].tolist()
    assert run.config.zca
    assert len(run.data.pool_indices) == 100
    assert not run.config.jitter
    (root / "test_batch").write_bytes(b"truncated")
    with raises_usage_error("test_batch is missing or corrupt"):
        load_data("cifar10")


def test_cityscapes_and_ade20k_have_their_own_label_tables(tmp_path):
    from torchvision.datasets import Cityscapes

    label_ids = np.arange(34, dtype=np.uint8)[None].repeat(34, 0)
    for seed, (short_name, long_name) in enumerate([("train", "training"), ("val", "validation")]):
        save_image(
            create_random_image(seed, 34, 34),
            tmp_path / f"data/cityscapes/leftImg8bit/{short_name}/ulm/u_1_leftImg8bit.png",
        )
        for suffix, pixels in {"labelIds": label_ids, "color": create_random_image(0)}.items():
            save_image(pixels, tmp_path / f"data/cityscapes/gtFine/{short_name}/ulm/u_1_gtFine_{suffix}.png")
        save_image(create_random_image(seed, 34, 34), tmp_path / f"data/ADEChallengeData2016/images/{long_name}/a.jpg")
        save_image(
            np.minimum(label_ids * 5, 150), tmp_path / f"data/ADEChallengeData2016/annotations/{long_name}/a.png"
        )
    cityscapes, ade = load_data("cityscapes", "--labeled 1"), load_data("ade20k")
    assert get_training_batch(cityscapes).labels[0, 0].tolist() == [
        IGNORE if label.ignore_in_eval else label.train_id for label in Cityscapes.classes[:34]
    ]
    assert cityscapes.classes.names == [
        label.name.replace(" ", "_") for label in Cityscapes.classes if not label.ignore_in_eval
    ]
    assert get_training_batch(ade).labels[0, 0, [0, 1, 33]].tolist() == [IGNORE, 4, 149]
    assert len(ade.classes.names) == 150


@pytest.mark.parametrize("name", ["cityscapes", "ade20k"])
def test_a_data_set_without_a_download_gives_instructions(name):
    with raises_usage_error(r"Download .*\.zip .*from http.* and extract"):
        load_data(name)


def test_an_external_unlabeled_directory_excludes_validation_images(dataset_directory, tmp_path):
    for index in range(3):
        save_image(create_random_image(900 + index), tmp_path / f"other/{index}.png")
    (tmp_path / "other/copy.png").write_bytes((dataset_directory / "val/images/val0.png").read_bytes())
    assert get_names(load_data(dataset_directory, "--labeled 2 --unlabeled other").unlabeled) == {"0", "1", "2"}


def test_a_large_image_is_downscaled_for_training_but_evaluated_at_full_size(dataset_directory):
    for split_name in ("train", "val"):
        save_image(
            Image.new("RGB", (1500, 1000), "red" if split_name == "val" else "blue"),
            dataset_directory / split_name / "images/big.jpg",
        )
        save_image(np.ones((1000, 1500), np.uint8), dataset_directory / split_name / "masks/big.png")
    run = train_script(dual_teacher, dataset_directory, "--size 96")
    assert get_training_batch(run.data).images.shape[1:3] == (64, 96)
    assert run.data.evaluate(run.state["student"]).confusion.get_counts().sum() == 1500 * 1000 + 2 * 40 * 56


def test_a_cifar10_batch_that_contains_code_is_rejected_without_running_it(tmp_path):
    class CreatesFile:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    (tmp_path / "data/cifar-10-batches-py").mkdir(parents=True)
    (tmp_path / "data/cifar-10-batches-py/data_batch_1").write_bytes(pickle.dumps(CreatesFile()))
    with raises_usage_error("data_batch_1 .*forbidden global"):
        load_data("cifar10")
    assert not (tmp_path / "ran").exists()


def test_mnist_is_read_from_its_archives_and_not_flipped(tmp_path, monkeypatch):
    (tmp_path / "data/MNIST/raw").mkdir(parents=True)
    pixels = np.random.default_rng(0).integers(256, size=(200, 28, 28), dtype=np.uint8)
    for name in datasets.MNIST_FILES:
        content = bytes(16) + pixels.tobytes() if "images" in name else bytes(8) + bytes(range(10)) * 20
        (tmp_path / "data/MNIST/raw" / name).write_bytes(archive := gzip.compress(content))
        monkeypatch.setitem(datasets.MNIST_FILES, name, hashlib.md5(archive).hexdigest())
    data = load_data("mnist", "--labeled 100 --crop 28 --weak-shift 0")
    assert np.bincount([example.label for example in data.labeled]).tolist() == [10] * 10
    batch = get_training_batch(data)
    expected = pixels[[int(example.name.removeprefix("train/")) for example in data.labeled + data.unlabeled]]
    assert np.array_equal((255 * common.create_weak_view(batch, data).images[:, 1]).round(), expected)


def test_the_mnist_checksums_match_torchvisions():
    from torchvision.datasets import MNIST

    assert dict(MNIST.resources) == datasets.MNIST_FILES


def test_pool_limits_the_unlabeled_images():
    small, large = (load_data("shapes-cls", f"--pool {count}") for count in (7, 20))
    assert len(small.unlabeled) == 7
    assert get_names(small.unlabeled) < get_names(large.unlabeled)
    assert get_names(small.labeled) == get_names(large.labeled)


def test_a_split_file_that_needs_sbd_is_rejected_with_the_cause(tmp_path):
    create_voc_directory(tmp_path / "data")
    (tmp_path / "split.txt").write_text("JPEGImages/2007_000016.jpg SegmentationClass/2007_000016.png")
    with raises_usage_error("SBD masks are not supported"):
        load_data("voc", "--split split.txt")
