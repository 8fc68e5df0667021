"""Write a trained run as one fp32 file that runs without this project: ONNX, or a torch.export program (.pt2).

Its input is RGB images [B, 3, H, W] in [0, 1], of any size. Its output is logits, [B, C] or [B, C, H, W].
"""

import argparse
import importlib.util
import json
import tempfile
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import common
from common import Example, UsageError
from plumbing.data.images import IntensityRange, limit_size, read_image
from plumbing.data.loading import BatchDecoder
from plumbing.data.sampling import shuffle_examples
from plumbing.models.windows import get_window_side

from . import trained_run
from .trained_run import TrainedRun

MIN_AGREEMENT = 99.9  # percent of the pixels or images
VERIFIED_IMAGE_COUNT = 8
ONNX_PACKAGES = ("onnx", "onnxscript", "onnxruntime")
Model = Callable[[Tensor], Tensor]


class StandaloneModel(nn.Module):
    """The run's network, with the resizing that tools.predict does while it decodes."""

    def __init__(self, run: TrainedRun) -> None:
        super().__init__()
        self.model = run.model.to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]
        self.config = run.config

    def forward(self, images: Tensor) -> Tensor:
        height, width = images.shape[2:]
        crop = self.config.crop
        if self.config.center_crop and not self.config.segmentation:
            side = torch.sym_min(height, width)
            images = images.narrow(2, (height - side) // 2, side).narrow(3, (width - side) // 2, side)
        if not self.config.segmentation:
            return self.model(resize_images(images, crop, crop))

        longer_side = torch.sym_max(torch.sym_max(height, width), self.config.size)  # smaller images keep their size
        sides = [(side * self.config.size + longer_side // 2) // longer_side for side in (height, width)]
        return F.interpolate(self.model(resize_images(images, *sides)), (height, width), mode="bilinear")


def resize_images(images: Tensor, height: Any, width: Any) -> Tensor:
    """As Pillow does: one axis at a time, each with anti-aliasing and rounded to 8 bits."""
    for size in (images.shape[2], width), (height, width):
        images = F.interpolate(images, size, mode="bilinear", antialias=True)
        images = (255 * images + 0.501).floor() / 255  # a tie rounds up, despite floating-point error
    return images


def export_program(run: TrainedRun) -> torch.export.ExportedProgram:
    images = torch.rand(2, 3, 3 * run.config.crop + 17, 2 * run.config.crop + 9)
    dynamic_shapes = [dict.fromkeys((0, 2, 3), torch.export.Dim.DYNAMIC)]
    try:
        return torch.export.export(StandaloneModel(run), (images,), dynamic_shapes=dynamic_shapes)
    except RuntimeError as error:
        cause = str(error).strip().splitlines()[0]
        raise UsageError(f"PyTorch cannot export this network for every image size ({cause}).") from None


def get_metadata(run: TrainedRun) -> dict[str, str]:
    """Each value is JSON. `values` holds each class's id, or its color as 0xRRGGBB, in the training masks."""
    metadata = {"task": run.config.task, "classes": run.classes.names, "values": run.classes.values}
    return {name: json.dumps(value) for name, value in metadata.items()}


def save_onnx(program: torch.export.ExportedProgram, metadata: dict[str, str], path: Path) -> Model:
    """Return the saved model, as onnxruntime runs it."""
    import onnxruntime

    converted = torch.onnx.export(program, output_names=["logits"], verbose=False)
    assert converted is not None
    converted.model.metadata_props.update(metadata)
    for node in converted.model.graph:
        node.metadata_props.clear()  # stack traces, with this machine's paths
    converted.save(path, external_data=False)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return lambda images: torch.from_numpy(session.run(None, {"images": images.contiguous().numpy()})[0])


def save_pt2(program: torch.export.ExportedProgram, metadata: dict[str, str], path: Path) -> Model:
    """Return the saved model, loaded again."""
    program.example_inputs = None
    torch.export.save(program, path, extra_files=metadata)
    return torch.export.load(path).module()


def measure_agreement(model: Model, run: TrainedRun, examples: list[Example]) -> float:
    """The percentage of pixels, or images, for which `model` and tools.predict give the same class."""
    config = run.config
    matches = []
    for example in examples:
        size = example.size
        if config.segmentation:  # the exported model has no windows, and holds all logits at once
            size = limit_size(size, get_window_side(len(run.classes.names), config))
        pixels = read_image(example.image, size, IntensityRange(config.black, config.white))

        batch = BatchDecoder([Example(example.name, pixels, size=size)], run.classes, config, False).decode_batch([0])
        logits = model(common.to_float_images(torch.tensor(pixels)[None]))
        matches.append((logits.argmax(1) == run.predict_labels(batch).classes).flatten())
    return 100 * float(torch.cat(matches).double().mean())


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    trained_run.add_arguments(parser, "an image or a directory to verify the file on")
    parser.add_argument("--out", type=Path, required=True, help="the file to write, ending in .onnx or .pt2")
    parser.add_argument("--overwrite", action="store_true", help="replace that file")
    args = parser.parse_args(argv)

    save_model = {".onnx": save_onnx, ".pt2": save_pt2}.get(args.out.suffix.lower())
    if save_model is None:
        raise UsageError(f"--out must end in .onnx or .pt2, not {args.out}.")
    if save_model is save_onnx and not all(map(importlib.util.find_spec, ONNX_PACKAGES)):
        raise UsageError(f"ONNX needs three packages. Run: pip install {' '.join(ONNX_PACKAGES)} (or export to .pt2)")
    if args.out.exists() and not args.overwrite:
        raise UsageError(f"{args.out} exists. Choose another --out, or add --overwrite.")

    run = trained_run.load_run(args.run, "cpu", trained_run.import_network(args.network), precision="fp32")
    examples = trained_run.list_inputs(args.run, args.input, None, run)
    examples = [example.without_label() for example in shuffle_examples(examples, 0)[:VERIFIED_IMAGE_COUNT]]
    trained_run.inspect_inputs(examples, run, IntensityRange(0, 0))

    print("Exporting; this can take a minute.")
    args.out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=args.out.parent) as directory, warnings.catch_warnings(action="ignore"):
        path = Path(directory, args.out.name)
        agreement = measure_agreement(save_model(export_program(run), get_metadata(run), path), run, examples)
        if agreement < MIN_AGREEMENT:
            raise UsageError(f"the export agrees with tools.predict on only {agreement:.2f}%, so it was not written.")
        path.replace(args.out)

    unit = "the pixels of " if run.config.segmentation else ""
    print(f"Wrote {args.out} ({args.out.stat().st_size / 1e6:.1f} MB).")
    print(f"It agrees with tools.predict in fp32 on {agreement:.2f}% of {unit}{len(examples)} images.")


if __name__ == "__main__":
    with common.handle_usage_errors():
        main()
