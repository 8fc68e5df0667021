"""Decoding images and masks with Pillow, and interpreting their pixel values."""

import math
import struct
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
from PIL import ExifTags, Image, ImageFilter, ImageOps, ImageStat, TiffImagePlugin

from ..errors import UsageError

IMAGE_EXTENSIONS = ("jpg", "jpeg", "jfif", "png", "tif", "tiff", "bmp", "webp", "avif", "gif")
MAX_PIXELS = 80_000_000  # per image
Image.MAX_IMAGE_PIXELS = None  # open_image enforces MAX_PIXELS instead, with a clearer message
THUMBNAIL_SIDE = 16
NO_ID = -1  # the id of a mask pixel that has only a color
VOID = -1  # what read_mask returns for a negative or NaN pixel
Size = tuple[int, int]  # width and height


class IntensityRange(NamedTuple):
    """The values that map to 0 and to 255 in an image of more than 8 bits."""

    black: float
    white: float


class MaskValue(NamedTuple):
    """A value in a label, both as an id and as a color."""

    id: int  # or NO_ID
    color: int  # 0xRRGGBB

    @property
    def is_gray(self) -> bool:
        """Whether R, G and B all equal the id."""
        return self.color == self.id * 0x010101


def limit_size(size: Size, max_side: int) -> Size:
    """Downscale `size` so that its longer side is at most `max_side`."""
    scale = min(1, max_side / max(size))
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def has_high_bit_depth(image: Image.Image) -> bool:
    """Whether the image has a single channel of more than 8 bits."""
    return image.mode[0] in "IF"


def open_image(path: Path, min_side: int | None = None) -> tuple[Image.Image, Size]:
    """The decoded image and its full size, both after applying the EXIF orientation.

    With `min_side`, a JPEG is decoded faster, at a reduced resolution whose sides are at least `min_side`.
    """
    try:
        with Image.open(path) as image:
            check_image_supported(image, path)
            width, height = image.size
            image.info["has_extra_band"] = "RGBX" in str(image.tile) and image.format == "TIFF"  # Pillow drops it
            image.info["is_16_bit_color"] = not has_high_bit_depth(image) and ";16" in str(image.tile)

            is_reduced = min_side and image.draft(None, (min_side, min_side))
            if is_reduced and image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8):  # rotated by 90°
                width, height = height, width
            ImageOps.exif_transpose(image, in_place=True)  # also decodes the pixels
            return image, (width, height) if is_reduced else image.size
    except (OSError, SyntaxError, ValueError) as error:
        check_tiff_samples(path)
        raise UsageError(f"{path} is corrupt or not an image ({error}). Replace or remove it.") from error


def check_image_supported(image: Image.Image, path: Path) -> None:
    """Raise UsageError for an image that Pillow would decode only partially, or too slowly."""
    size = image.size
    if math.prod(size) > MAX_PIXELS:
        raise UsageError(f"{path} has {size[0]} x {size[1]} pixels; the limit is {MAX_PIXELS:,}. Downscale it.")
    if image.format == "TIFF":
        check_tiff_samples(path)

    frame_count = 1 if image.format == "MPO" else getattr(image, "n_frames", 1)  # MPO: a JPEG with a preview
    if frame_count > 1:
        image.seek(1)
        if image.size == size:  # a smaller frame is a thumbnail
            raise UsageError(f"{path} has {frame_count} pages or frames. Save each as a separate file.")
        image.seek(0)


def check_tiff_samples(path: Path) -> None:
    """Raise UsageError for a valid TIFF with more bands, or more bits per sample, than Pillow supports."""
    with suppress(OSError, SyntaxError, ValueError, struct.error), path.open("rb") as file:
        header = file.read(16)
        is_big_tiff = header[2:3] == b"+"
        tags = TiffImagePlugin.ImageFileDirectory_v2(header if is_big_tiff else header[:8])
        file.seek(cast(int, tags.next))
        tags.load(file)

        band_count = tags.get(ExifTags.Base.SamplesPerPixel, 1)
        bit_depth = max(tags.get(ExifTags.Base.BitsPerSample, [1]))
        has_alpha = any(tags.get(ExifTags.Base.ExtraSamples, []))
        is_grayscale = tags.get(ExifTags.Base.PhotometricInterpretation) in (0, 1)
        max_band_count = 1 + has_alpha if is_grayscale else 4
        max_bit_depth = 32 if band_count == 1 else 16
        if band_count > max_band_count or bit_depth > max_bit_depth:
            raise UsageError(
                f"{path} has {band_count} band(s) of {bit_depth} bits. "
                "Save it as 8-bit RGB, or as one band of up to 32 bits."
            )


def measure_intensity_range(image: Image.Image, path: Path) -> IntensityRange:
    """The range of a high-bit-depth image's values, excluding outliers."""
    pixels = np.asarray(image)
    if not np.isfinite(pixels).all():
        raise UsageError(f"{path} has NaN or infinite pixels. Replace them, for example with numpy.nan_to_num.")
    stride = max(1, min(pixels.shape) // 256)
    pixels = pixels[::stride, ::stride].astype(np.float64)

    # Exclude a "no data" sentinel such as -9999, which lies far outside the other values.
    inliers = pixels[(pixels > pixels.min()) & (pixels < pixels.max())]
    if len(np.unique(inliers)) > 16 and np.ptp(pixels) > 20 * np.ptp(inliers):
        pixels = inliers
    return IntensityRange(*np.quantile(pixels, [0.002, 0.998], method="nearest").tolist())


def has_fourth_band(image: Image.Image) -> bool:
    """Whether a fourth band holds data. Real transparency is 0 or 255 nearly everywhere, or else constant."""
    if image.mode != "RGBA":
        return image.info["has_extra_band"]
    histogram = image.getchannel("A").histogram()
    pixel_count = math.prod(image.size)
    return sum(histogram[1:250]) > pixel_count / 2 and max(histogram) < pixel_count


def composite_background(image: Image.Image) -> Image.Image:
    """Composite an image with a transparent background onto white, or onto black if its foreground is white."""
    image = image.convert("RGBA")
    alpha = image.getchannel("A")
    transparent_fraction = alpha.histogram()[0] / math.prod(image.size)
    if not 0.01 < transparent_fraction < 1:  # the fourth channel does not encode a background
        return image
    foreground_brightness = ImageStat.Stat(image.convert("L"), alpha).mean[0]
    background = Image.new("RGBA", image.size, "black" if foreground_brightness > 200 else "white")
    return Image.alpha_composite(background, image)


def convert_to_rgb(image: Image.Image, intensity_range: IntensityRange) -> Image.Image:
    if has_high_bit_depth(image):  # convert() would clip the values
        pixels = np.array(image, np.float32)
        pixels -= intensity_range.black
        pixels *= 255
        pixels /= intensity_range.white - intensity_range.black
        image = Image.fromarray(pixels.clip(0, 255, out=pixels).round(out=pixels).astype(np.uint8))
    elif image.has_transparency_data:
        image = composite_background(image)
    return image if image.mode == "RGB" else image.convert("RGB")


def create_thumbnail(image: Image.Image, own_range: IntensityRange | None) -> bytes:
    """RGB pixels that barely depend on the file's encoding or size."""
    black, white = own_range or (0, 0)
    image = convert_to_rgb(image, IntensityRange(black, white if white > black else black + 1))
    return image.resize((THUMBNAIL_SIDE, THUMBNAIL_SIDE), Image.Resampling.BILINEAR).tobytes()


def read_image(
    source: Path | np.ndarray, size: Size, intensity_range: IntensityRange, center_crop: bool = False
) -> np.ndarray:
    """[H, W, 3] uint8, resized to `size`."""
    if isinstance(source, np.ndarray) and source.shape == (size[1], size[0], 3):
        return source
    image = open_image(source, min(size))[0] if isinstance(source, Path) else Image.fromarray(source)
    image = convert_to_rgb(image, intensity_range)

    if center_crop:
        image = ImageOps.fit(image, size, Image.Resampling.BILINEAR)
    elif image.size != size:
        image = image.resize(size, Image.Resampling.BILINEAR)
    return np.asarray(image)


def open_mask(path: Path) -> Image.Image:
    """The mask in mode P, L, I or RGB, containing only ids or colors."""
    mask = open_image(path)[0]
    if mask.format in ("JPEG", "MPO"):
        return binarize_jpeg_mask(mask, path)
    if has_high_bit_depth(mask):
        return convert_to_integer_mask(mask, path)
    if mask.format == "GIF" and all(len(set(rgb)) == 1 for rgb in list_colors(mask.convert("RGB"), path)):
        return mask.convert("L")  # a grayscale GIF has a palette too, in arbitrary order
    if mask.mode in ("P", "L", "RGB"):
        return mask

    if mask.has_transparency_data:
        colors = list_colors(mask.convert("RGBA"), path)
        visible_colors = {rgba[:3] for rgba in colors if rgba[3]}
        transparent_colors = {rgba[:3] for rgba in colors if not rgba[3]}
        if visible_colors & transparent_colors:
            raise UsageError(
                f"{path} has visible and transparent pixels of the same color. "
                "Flatten it onto a background of a different color."
            )
    return mask.convert("RGB")


def binarize_jpeg_mask(mask: Image.Image, path: Path) -> Image.Image:
    """Threshold a black-and-white mask, which removes its thin JPEG artifacts."""
    grayscale = mask.convert("L")
    midtones = grayscale.point(lambda value: 255 * (16 <= value < 240))
    has_only_low_values = grayscale.getextrema()[1] in range(1, 16)
    if has_only_low_values or midtones.filter(ImageFilter.MinFilter(5)).getbbox():
        raise UsageError(
            f"{path} is lossy (a JPEG) and not only black and white. Export the masks again from your "
            "labeling tool, as PNG; converting these files would keep the artifacts."
        )
    return grayscale.point(lambda value: 255 * (value >= 128))


def convert_to_integer_mask(mask: Image.Image, path: Path) -> Image.Image:
    values = np.asarray(mask)
    values = np.where(values >= 0, values, np.int32(VOID))  # NaN >= 0 is false
    if values.max() > 65535 or (values != values.round()).any():
        raise UsageError(f"{path} contains fractions or values above 65535. Save masks as integers, one per class.")
    return Image.fromarray(values.astype(np.int32))


def list_colors(mask: Image.Image, path: Path) -> list[Any]:
    counts = mask.getcolors()
    if counts is None:
        raise UsageError(
            f"{path} is lossy (anti-aliased) or has over 256 values. Export masks as PNG, without anti-aliasing."
        )
    return [color for _, color in counts]


def list_mask_values(mask: Image.Image, path: Path) -> list[MaskValue]:
    colors = list_colors(mask, path)
    if mask.mode == "RGB":
        return [MaskValue(rgb[0] if len(set(rgb)) == 1 else NO_ID, int.from_bytes(rgb)) for rgb in colors]
    if mask.mode == "P":
        palette = bytes(mask.getpalette() or [])
        return [MaskValue(index, int.from_bytes(palette[3 * index : 3 * index + 3])) for index in colors]
    return [MaskValue(gray, gray * 0x010101) for gray in colors if gray != VOID]


def read_mask(source: Path | np.ndarray, size: Size, by_color: bool) -> np.ndarray:
    """[H, W] ids, or colors as 0xRRGGBB, resized to `size`."""
    mask = open_mask(source) if isinstance(source, Path) else Image.fromarray(source)
    if mask.size != size:
        mask = mask.resize(size, Image.Resampling.NEAREST)
    if by_color:
        return np.frombuffer(mask.convert("RGB").tobytes("raw", "BGRX"), "<i4").reshape(size[::-1])
    return np.asarray(mask.convert("L") if mask.mode == "RGB" else mask)
