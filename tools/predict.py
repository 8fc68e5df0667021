"""Label images with a trained run (masks, or predictions.csv), and score it wherever true labels are given."""

import argparse
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

import common
from common import Example, UsageError
from plumbing.config import BaseSettings
from plumbing.data import layouts
from plumbing.data.auto_settings import check_image_scale
from plumbing.data.images import IntensityRange
from plumbing.data.loading import BatchDecoder
from plumbing.data.sources import find_origins, select_independent
from plumbing.models.windows import Prediction
from plumbing.training.checkpoints import load_checkpoint, unpack_training_images
from plumbing.training.performance import retain_freed_memory

from . import prediction_files, trained_run
from .ranking import rank_examples
from .scores import Scores
from .trained_run import TrainedRun, load_run

__all__ = ["load_run"]


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    trained_run.add_arguments(parser, "an image or a directory; one laid out like val/ is also scored")
    parser.add_argument("--out", type=Path, help="the output directory; without it, only score")
    parser.add_argument("--masks", type=Path, help="a directory of true masks to score against")
    parser.add_argument("--overlay", action="store_true", help="also write STEM.overlay.jpg")
    parser.add_argument("--confidence", action="store_true", help="also write STEM.confidence.png")
    parser.add_argument("--rank", type=int, metavar="N", help="also list the N images to label next, in ranking.csv")
    parser.add_argument("--overwrite", action="store_true", help="replace earlier predictions")
    parser.add_argument("--size", type=int, help="segmentation: downscale to this longer side; by default, the run's")
    parser.add_argument("--black", type=float, default=0, help="the black level of images with more than 8 bits")
    parser.add_argument("--white", type=float, default=0, help="their white level; by default, both are the run's")
    parser.add_argument("--device", default=BaseSettings.device, help="default: %(default)s")
    args = parser.parse_args(argv)

    if (args.black or args.white) and not args.black < args.white:
        raise UsageError("--white must be given with --black, and be above it.")
    if args.size is not None and args.size < 16:
        raise UsageError(f"--size must be 16 or more, not {args.size}.")
    if args.rank is not None and args.rank < 1:
        raise UsageError(f"--rank must be 1 or more, not {args.rank}.")
    if (args.overlay or args.confidence or args.rank) and not args.out:
        raise UsageError("--overlay, --confidence and --rank write files, so they need --out.")
    return args


def list_outputs(examples: list[Example], segmentation: bool, args: argparse.Namespace) -> list[Path]:
    outputs = [args.out / "ranking.csv"] if args.rank else []
    if not segmentation:
        return [*outputs, args.out / "predictions.csv"]
    requests = {".png": True, ".overlay.jpg": args.overlay, ".confidence.png": args.confidence}
    suffixes = [suffix for suffix, is_requested in requests.items() if is_requested]
    return outputs + [args.out / (example.name + suffix) for example in examples for suffix in suffixes]


def select_unseen(labeled: list[Example], checkpoint: dict[str, Any], config: BaseSettings) -> list[Example]:
    """The examples that share no source with an image that the run trained on."""
    training_images = unpack_training_images(checkpoint)
    origins = find_origins(labeled + training_images, config.group_sources)
    unseen = select_independent(labeled, training_images, origins)
    if not unseen:
        print("The run trained on all these images, or on their sources. Expect a lower score on new images.")
    elif len(unseen) < len(labeled):
        print(f"Not scoring {len(labeled) - len(unseen)} images: the run trained on them, or on their sources.")
    return unseen


def iterate_predictions(run: TrainedRun, examples: list[Example]) -> Iterator[tuple[Example, Prediction, torch.Tensor]]:
    """Each example with its prediction and its true label, in no particular order."""
    with tqdm(total=len(examples), unit="image", leave=False) as bar:
        for batch in BatchDecoder(examples, run.classes, run.config, training=False).iterate_by_size():
            indices = batch.indices.tolist()
            batch = batch.to(torch.device(run.config.device))
            for index, classes, confidence, label in zip(
                indices, *run.predict_labels(batch), batch.labels, strict=True
            ):
                yield examples[index], Prediction(classes, confidence), label
            bar.update(len(indices))


def save_segmentation(example: Example, prediction: Prediction, run: TrainedRun, args: argparse.Namespace) -> None:
    mask = prediction.classes.cpu().numpy()
    prediction_files.save_mask(mask, run.classes, args.out / f"{example.name}.png")
    if args.overlay:
        prediction_files.save_overlay(mask, run, example, args.out / f"{example.name}.overlay.jpg")
    if args.confidence:
        confidence = (255 * prediction.confidence).round_().byte().cpu().numpy()
        prediction_files.save_confidence(confidence, args.out / f"{example.name}.confidence.png")


def predict_examples(
    run: TrainedRun, examples: list[Example], scored: set[Example], args: argparse.Namespace
) -> Scores:
    """Threads write each image's files during the next forward pass."""
    scores = Scores(run)
    rows: dict[Example, list[str]] = {}
    pending: deque[Future[None]] = deque()

    with ThreadPoolExecutor(2) as executor:
        for example, prediction, label in iterate_predictions(run, examples):
            if example in scored:
                scores.add_image(example, prediction, label)
            if args.out and run.config.segmentation:
                pending.append(executor.submit(save_segmentation, example, prediction, run, args))
            elif args.out:
                class_name = run.classes.names[prediction.classes]
                rows[example] = [prediction_files.get_file_name(example), class_name, f"{prediction.confidence:.4f}"]

            max_pending = 32 if label.numel() < 2**22 else 0  # large masks must not accumulate in memory
            while len(pending) > max_pending:
                pending.popleft().result()
    for future in pending:
        future.result()

    if rows:
        ordered_rows = [rows[example] for example in examples]
        prediction_files.save_csv(prediction_files.PREDICTIONS_HEADER, ordered_rows, args.out / "predictions.csv")
    return scores


def save_ranking(run: TrainedRun, unlabeled: list[Example], count: int, path: Path) -> None:
    file_names = map(prediction_files.get_file_name, rank_examples(run, unlabeled, count))
    rows = [[str(rank), file_name] for rank, file_name in enumerate(file_names, 1)]
    prediction_files.save_csv(prediction_files.RANKING_HEADER, rows, path)
    print(f"Listed {len(rows)} images to label next in {path}")


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_arguments(argv)
    retain_freed_memory()
    checkpoint = load_checkpoint(args.run)
    run = trained_run.restore_run(checkpoint, args.run, args.device, trained_run.import_network(args.network))
    config = run.config

    examples = trained_run.list_inputs(args.run, args.input, args.masks, run)
    labeled = [example for example in examples if example.label is not None]
    if not args.out and not labeled:
        raise UsageError(f"{args.input} has no true labels to score against. Give --out to write predictions.")
    unlabeled = [example for example in examples if example.label is None]
    if args.rank and not unlabeled:
        raise UsageError("--rank needs images without labels. Give their directory after the run.")

    report_name = f"scores-{args.input.resolve().stem}" if args.input else "scores"
    report_directory = trained_run.get_run_directory(args.run) / report_name
    outputs = []
    if args.out:
        report_directory = args.out / "scores"
        outputs = list_outputs(examples, config.segmentation, args)
        report_paths = [report_directory, args.out / "scores.json"] if labeled else []
        prediction_files.check_outputs(outputs + report_paths, examples, args.overwrite)

    trained_run.inspect_inputs(examples, run, IntensityRange(args.black, args.white))
    if args.input and args.input.is_dir():
        layouts.report_unused_images([args.input], examples)
    if args.size:
        config.tile = config.tile or config.size  # windows keep the trained size
        config.size = args.size
    elif args.input and config.segmentation and "labeled_side" in checkpoint:
        check_image_scale(max(examples, key=lambda example: max(example.size)), checkpoint["labeled_side"], config.size)
    unseen = select_unseen(labeled, checkpoint, config) if args.input and labeled else labeled
    del checkpoint  # it holds the optimizer and the teachers too

    for directory in {path.parent for path in outputs}:
        directory.mkdir(parents=True, exist_ok=True)
    scores = predict_examples(run, examples, set(unseen or labeled), args)
    if args.out:
        print(f"Labeled {len(examples)} images into {args.out}")
    if args.rank:
        save_ranking(run, unlabeled, args.rank, args.out / "ranking.csv")
    if labeled:
        scores.write_report(report_directory, dict(run=args.run, input=args.input, trained_on=not unseen))


if __name__ == "__main__":
    with common.handle_usage_errors():
        main()
