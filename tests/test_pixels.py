"""Pixel formats other than 8-bit RGB: the contrast is preserved, or the file is rejected by name."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from common import IGNORE

from .helpers import (
    create_random_image,
    create_segmentation_directory,
    create_striped_mask,
    get_training_batch,
    load_data,
    raises_usage_error,
    save_image,
)


def convert_files(root, subdirectory, convert, suffix=".tif"):
    for path in list(root.glob(f"*/{subdirectory}/*.png")):
        with Image.open(path) as image:
            pixels = np.asarray(image)
        path.unlink()
        save_image(convert(pixels[..., 0] if subdirectory == "images" else pixels), path.with_suffix(suffix))


def set_first_pixel(pixels, value):
    pixels[0, 0] = value
    return pixels


@pytest.mark.parametrize(
    "convert",
    [
        lambda x: set_first_pixel(x.astype(np.float32) / 255, 1.05),
        lambda x: set_first_pixel(x.astype(np.float32) / 255, 1e6),
        lambda x: np.where(np.arange(40)[:, None] < 1, np.float32(-9999), x / np.float32(255)),
        lambda x: x.astype(np.int32) * 8 - 1000,
        lambda x: x.astype(np.float32) / 10 - 30,
        lambda x: (x.astype(np.float32) - 128) / 74,
        lambda x: x.astype(np.float32) * 1e-6,
        lambda x: x.astype(np.uint16) + 30000,
    ],
    ids=["just over 1", "a hot pixel", "no data", "CT", "decibels", "z-scores", "tiny", "a narrow band"],
)
def test_high_bit_depth_images_keep_their_contrast(dataset_directory, convert):
    convert_files(dataset_directory, "images", convert)
    decoded = get_training_batch(load_data(dataset_directory)).images[0, 1:, :, 0].numpy().astype(int)
    assert np.abs(decoded - create_random_image(0)[1:, :, 0]).max() <= 2


def test_a_nodata_value_that_removes_all_contrast_requires_explicit_levels(dataset_directory):
    convert_files(dataset_directory, "images", lambda x: x.astype(np.float32) / 255)
    save_image(
        np.where(create_striped_mask(0) == 0, -9999, 0.5).astype(np.float32),
        dataset_directory / "train/images/train5.tif",
    )
    with raises_usage_error("would be blank.*--black and --white"):
        load_data(dataset_directory)
    assert np.array_equal(
        get_training_batch(load_data(dataset_directory, "--black 0 --white 1")).images[0, ..., 0],
        create_random_image(0)[..., 0],
    )


def save_16_bit_rgb_png(pixels, path):
    def encode_chunk(chunk_type, content):
        return (
            struct.pack(">I", len(content)) + chunk_type + content + struct.pack(">I", zlib.crc32(chunk_type + content))
        )

    header = struct.pack(">IIBBBBB", pixels.shape[1], pixels.shape[0], 16, 2, 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels))
    path.write_bytes(
        b"\x89PNG\r\n\x1a\n" + encode_chunk(b"IHDR", header) + encode_chunk(b"IDAT", rows) + encode_chunk(b"IEND", b"")
    )


def test_16_bit_color_is_read_only_if_it_uses_the_high_bits(dataset_directory):
    save_16_bit_rgb_png(create_random_image(0).astype(int) * 257, dataset_directory / "train/images/train0.png")
    assert np.array_equal(get_training_batch(load_data(dataset_directory)).images[0], create_random_image(0))
    save_16_bit_rgb_png(create_random_image(0).astype(int) * 16, dataset_directory / "train/images/train0.png")
    with raises_usage_error("train0.png is 16-bit color that uses only the low bits"):
        load_data(dataset_directory)


@pytest.mark.parametrize("mode", ["RGBA", "LA"])
@pytest.mark.parametrize("foreground", [0, 255])
def test_transparent_images_are_composited_onto_a_contrasting_background(dataset_directory, mode, foreground):
    image = Image.new(mode[:-1], (56, 40), "white" if foreground else "black")
    image.putalpha(Image.fromarray(np.uint8(255) * (create_striped_mask(0) == 1)))
    save_image(image, dataset_directory / "train/images/train0.png")
    assert np.array_equal(
        get_training_batch(load_data(dataset_directory)).images[0, ..., 0],
        np.where(create_striped_mask(0) == 1, foreground, 255 - foreground),
    )


@pytest.mark.parametrize(
    ("void", "dtype"), [(-1, np.int32), (-9999, np.float32), (np.nan, np.float32), (65535, np.uint16)]
)
def test_void_mask_values_are_ignored(tmp_path, void, dtype):
    root = create_segmentation_directory(tmp_path / "dataset")
    convert_files(root, "masks", lambda mask: np.array([0, 1, void], dtype)[mask])
    assert np.array_equal(
        get_training_batch(load_data(root)).labels[0], np.array([0, 1, IGNORE])[create_striped_mask(0)]
    )


def test_binary_jpeg_masks_are_read(tmp_path):
    root = create_segmentation_directory(tmp_path / "dataset", class_count=2)
    convert_files(root, "masks", lambda mask: mask * 255, suffix=".jpg")
    assert np.array_equal(
        get_training_batch(load_data(root)).labels, [create_striped_mask(index, 2) for index in range(6)]
    )


def test_color_masks_with_a_transparent_background_are_read(tmp_path):
    colors = np.array([[0, 0, 0, 0], [9, 200, 0, 255], [200, 0, 0, 255]], np.uint8)
    assert np.array_equal(
        get_training_batch(
            load_data(create_segmentation_directory(tmp_path / "dataset", lambda mask: colors[mask]))
        ).labels[0],
        create_striped_mask(0),
    )


def save_multiband_tiff(path, band_count):
    tags = {256: 56, 257: 40, 258: 8, 262: 1, 273: 200, 277: band_count, 278: 40, 279: 56 * 40 * band_count}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    path.write_bytes((b"II*\0" + struct.pack("<IH", 8, len(tags)) + entries).ljust(200 + 56 * 40 * band_count, b"\0"))


RGBA_WITH_OPAQUE_BLACK = np.array([[0, 0, 0, 0], [0, 0, 0, 255], [200, 0, 0, 255]], np.uint8)
CORRUPTIONS = {
    "x.tif has NaN": lambda root: save_image(
        set_first_pixel(np.ones((9, 9), np.float32), np.nan), root / "train/images/x.tif"
    ),
    "x.tif has 3 pages": lambda root: save_image(
        create_random_image(0),
        root / "train/images/x.tif",
        save_all=True,
        append_images=[Image.fromarray(create_random_image(1))] * 2,
    ),
    "x.tif has 13 band": lambda root: save_multiband_tiff(root / "train/images/x.tif", 13),
    "train0.png has visible and transparent pixels of the same color": lambda root: save_image(
        RGBA_WITH_OPAQUE_BLACK[create_striped_mask(0)], root / "train/masks/train0.png"
    ),
    "train0.png contains fractions": lambda root: save_image(
        create_striped_mask(0) / np.float32(2), root / "train/masks/train0.png", format="TIFF"
    ),
    "train0.png is lossy.*not only black and white": lambda root: save_image(
        create_striped_mask(0) * 127, root / "train/masks/train0.png", format="JPEG"
    ),
}


@pytest.mark.parametrize("message", CORRUPTIONS)
def test_unsupported_pixel_formats_are_rejected_with_the_cause(dataset_directory, message):
    CORRUPTIONS[message](dataset_directory)
    with raises_usage_error(message):
        load_data(dataset_directory)


def test_validation_images_in_another_intensity_range_are_rejected(dataset_directory):
    convert_files(dataset_directory, "images", lambda x: x.astype(np.uint16) * 257)
    for index in range(2):
        save_image(
            create_random_image(50 + index)[..., 0] / np.float32(255), dataset_directory / f"val/images/val{index}.tif"
        )
    with raises_usage_error("val.*would be blank"):
        load_data(dataset_directory)


def test_bigtiff_is_read(dataset_directory):
    save_image(create_random_image(0), dataset_directory / "train/images/train0.png", format="TIFF", big_tiff=True)
    assert np.array_equal(get_training_batch(load_data(dataset_directory)).images[0], create_random_image(0))
