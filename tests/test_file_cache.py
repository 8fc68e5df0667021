import os
from pathlib import Path

import numpy as np
import pytest

from plumbing.data import file_cache, images

from .helpers import create_random_image, load_data, raises_usage_error, record_calls, save_image


@pytest.fixture(autouse=True)
def cache_every_file(monkeypatch):
    monkeypatch.setattr(file_cache, "MIN_CACHED_FILE_COUNT", 0)
    monkeypatch.setattr(file_cache, "MIN_FILE_AGE", -1)


def describe_examples(data):
    fields = ("name", "size", "digest", "thumbnail", "intensity_range", "label_values", "label_digest")
    return [repr(getattr(example, name)) for example in data.labeled + data.unlabeled + data.val for name in fields]


def test_a_second_start_inspects_no_file_and_finds_the_same(dataset_directory):
    save_image(create_random_image(9)[..., 0].astype(np.uint16) * 200, dataset_directory / "unlabeled/a.png")
    first = load_data(dataset_directory)
    with (
        record_calls(images, "create_thumbnail") as calls,
        record_calls(images, "list_mask_values") as mask_calls,
    ):
        second = load_data(dataset_directory)
    assert not calls and not mask_calls
    assert describe_examples(second) == describe_examples(first)


def test_a_changed_file_is_inspected_again_even_with_its_old_size_and_modification_time(dataset_directory):
    path = dataset_directory / "train/images/train0.png"
    status = path.stat()
    load_data(dataset_directory)
    path.write_bytes(bytes(status.st_size))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    with raises_usage_error("train0.png is corrupt"):
        load_data(dataset_directory)


def test_a_corrupt_cache_is_skipped(dataset_directory):
    expected = describe_examples(load_data(dataset_directory))
    (path,) = Path(".torch").rglob("*.sqlite")
    path.write_text("not a database " * 100)
    assert describe_examples(load_data(dataset_directory)) == expected
