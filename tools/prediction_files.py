"""The files that tools.predict writes for each image, and the protection of all other files."""

import csv
import io
from pathlib import Path

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from common import Example, UsageError
from plumbing.data.classes import Classes
from plumbing.data.images import IntensityRange, read_image
from plumbing.files import escape_csv_formula, read_json, write_text

from .trained_run import TrainedRun

SIGNATURE = "teacher-student prediction"  # in the metadata of each output image; --overwrite replaces no other image
PREDICTIONS_HEADER = ["file", "class", "confidence"]
RANKING_HEADER = ["rank", "file"]


def get_file_name(example: Example) -> str:
    """Its path relative to the input directory."""
    return example.name + (example.image.suffix if isinstance(example.image, Path) else "")


def save_png(image: Image.Image, path: Path) -> None:
    metadata = PngInfo()
    metadata.add_text("comment", SIGNATURE)
    image.save(path, pnginfo=metadata, compress_level=3)


def save_mask(labels: np.ndarray, classes: Classes, path: Path) -> None:
    """A palette PNG in the encoding of the training masks: with their ids as indices, or with their colors."""
    values = np.arange(len(classes.names)) if classes.by_color else np.array(classes.values)
    if values.max() > 255:
        mask = Image.fromarray(values.astype(np.uint16)[labels])
    else:
        palette = np.zeros((256, 3), np.uint8)
        palette[values] = classes.create_palette()
        mask = Image.fromarray(values.astype(np.uint8)[labels])
        mask.putpalette(palette.tobytes())
    save_png(mask, path)


def save_confidence(confidence: np.ndarray, path: Path) -> None:
    """A gray PNG, in which 255 is a probability of 1."""
    save_png(Image.fromarray(confidence), path)


def save_overlay(labels: np.ndarray, run: TrainedRun, example: Example, path: Path) -> None:
    image = Image.fromarray(read_image(example.image, example.size, IntensityRange(run.config.black, run.config.white)))
    colors = Image.fromarray(labels)
    colors.putpalette(run.classes.create_palette().tobytes())
    image.paste(colors, mask=Image.new("L", image.size, 128))
    image.save(path, comment=SIGNATURE)


def save_csv(header: list[str], rows: list[list[str]], path: Path) -> None:
    text = io.StringIO()
    csv.writer(text).writerows([header, *([escape_csv_formula(cell) for cell in row] for row in rows)])
    write_text(path, text.getvalue())


def is_prediction_file(path: Path) -> bool:
    if path.is_dir():  # a report
        return path.with_name(path.name + ".json").exists()
    if path.suffix == ".csv":
        headers = tuple(",".join(header).encode() + b"\r\n" for header in (PREDICTIONS_HEADER, RANKING_HEADER))
        return path.read_bytes().startswith(headers)
    if path.suffix == ".json":
        return read_json(path).keys() >= {"run", "input", "score"}
    with Image.open(path) as image:
        return image.info.get("comment") in (SIGNATURE, SIGNATURE.encode())


def check_outputs(outputs: list[Path], examples: list[Example], overwrite: bool) -> None:
    sources = [source for example in examples for source in (example.image, example.label)]
    inputs = {source.resolve() for source in sources if isinstance(source, Path)}
    existing = [path for path in outputs if path.exists()]
    if user_files := [path for path in existing if path.resolve() in inputs or not is_prediction_file(path)]:
        raise UsageError(f"writing {user_files[0]} would replace your own files. Choose another --out.")
    if existing and not overwrite:
        raise UsageError(f"{existing[0]} exists. Choose another --out, or add --overwrite.")
