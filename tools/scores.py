"""A report's scores, all from the confusion matrix: per class, per image, and as tables and figures."""

import math
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

import common
from common import Example, UsageError
from plumbing.files import write_json, write_text
from plumbing.models.windows import Prediction
from plumbing.training.report import format_class_scores
from plumbing.training.visualization import COLUMN_COUNT, draw_samples

from . import plot, tables
from .prediction_files import get_file_name
from .trained_run import TrainedRun

MAX_ANNOTATED_CLASSES = 30  # a larger confusion matrix has no room for names and numbers


class ImageScore(NamedTuple):
    score: float  # mIoU over the classes in its truth or prediction, or an error of 0 or 100
    confidence: float  # the mean over its pixels
    example: Example


def format_percentage(value: float) -> str:
    return "n/a" if math.isnan(value) else f"{value:.2f}"


class Scores:
    def __init__(self, run: TrainedRun) -> None:
        self.run = run
        self.names = run.classes.names
        self.metrics = common.Metrics(len(self.names), run.config)
        self.images: list[ImageScore] = []

    def add_image(self, example: Example, prediction: Prediction, label: Tensor) -> None:
        if self.run.config.segmentation:
            image_metrics = common.Metrics(len(self.names), self.run.config)
            image_metrics.update(prediction, label)
            self.metrics.confusion.counts += image_metrics.confusion.counts
            score = image_metrics.compute_per_class().nanmean()
        else:
            self.metrics.update(prediction, label)
            score = 100 * (prediction.classes != label)
        self.images.append(ImageScore(float(score), float(prediction.confidence.mean()), example))

    def sort_images(self) -> list[ImageScore]:
        """The worst first; of equal scores, the most confident. A mask that is entirely ignored has no score."""
        sign = 1 if self.run.config.segmentation else -1
        images = [image for image in self.images if not math.isnan(image.score)]
        return sorted(images, key=lambda image: (sign * image.score, -image.confidence, image.example.name))

    def tabulate_classes(self) -> list[list[str]]:
        columns = self.metrics.compute_class_scores()
        rows = [["class", *(f"{name} (%)" for name in columns)]]
        for index, name in enumerate(self.names):
            rows.append([name, *(format_percentage(float(column[index])) for column in columns.values())])

        # Every mean is over the classes in mIoU. Otherwise never predicting a class would raise the mean precision.
        means = [column.nan_to_num()[~columns["IoU"].isnan()].mean() for column in columns.values()]
        rows.append(["mean", *(format_percentage(float(mean)) for mean in means)])
        return rows

    def tabulate_confusion(self) -> list[list[str]]:
        counts = self.metrics.confusion.get_counts().long().tolist()
        rows = [[name, *map(str, row)] for name, row in zip(self.names, counts, strict=True)]
        return [["true class (rows), predicted class (columns)", *self.names], *rows]

    def tabulate_images(self) -> list[list[str]]:
        rows = [["file", self.run.config.metric, "confidence"]]
        for score, confidence, example in self.sort_images():
            rows.append([get_file_name(example), format_percentage(score), f"{confidence:.4f}"])
        return rows

    def draw_confusion(self) -> Any:
        """Each row is normalized, so that the diagonal is the recall."""
        counts = self.metrics.confusion.get_counts()
        percentages = (100 * counts / counts.sum(1, keepdim=True)).numpy()
        side = 3.5 + 0.3 * min(len(self.names), MAX_ANNOTATED_CLASSES)
        figure, (axis,) = plot.create_figure(1, 1, side + 1, side)
        figure.colorbar(axis.imshow(percentages, "Blues", vmin=0, vmax=100), label="% of the true class", shrink=0.7)
        axis.set(xlabel="predicted class", ylabel="true class")
        if len(self.names) > MAX_ANNOTATED_CLASSES:
            return figure

        labels = [name[:24] for name in self.names]
        axis.set_xticks(range(len(labels)), labels, rotation=45, ha="right", rotation_mode="anchor")
        axis.set_yticks(range(len(labels)), labels)
        for row, column in zip(*(percentages >= 0.5).nonzero(), strict=True):
            value = percentages[row, column]
            axis.text(column, row, f"{value:.0f}", ha="center", va="center", color="white" if value > 50 else "black")
        return figure

    def write_report(self, directory: Path, description: dict[str, Any]) -> None:
        """Print the scores, and write `directory` and a JSON file of the same name, which includes `description`."""
        _, classes, config = self.run
        score = self.metrics.compute_summary()[config.metric]
        per_class = self.metrics.compute_per_class().tolist()
        print(format_class_scores(self.names, per_class))
        print(f"{config.metric} {score:.2f} on {len(self.images)} images")

        directory.mkdir(parents=True, exist_ok=True)
        content = description | dict(images=len(self.images), metric=config.metric, score=score, classes=self.names)
        content["per_class"] = [None if math.isnan(value) else value for value in per_class]
        write_json(directory.with_name(directory.name + ".json"), content)
        tables.write_tables(self.tabulate_classes(), directory / "classes")
        write_text(directory / "confusion.csv", tables.format_csv(self.tabulate_confusion()))
        write_text(directory / "images.csv", tables.format_csv(self.tabulate_images()))

        if worst := [image.example for image in self.sort_images()[:COLUMN_COUNT]]:
            draw_samples(self.run.predict_labels, worst, classes, config, directory / "worst.png")
        try:
            plot.save_figure(self.draw_confusion(), directory / "confusion.png")
        except UsageError as error:  # matplotlib is optional
            print(f"No confusion.png: {error}")
        print(f"Wrote {directory} and {directory}.json")
