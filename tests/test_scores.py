"""The report of tools.predict."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import common
import dual_teacher
import mean_teacher
from common import IGNORE, Example
from plumbing.data.classes import Classes
from plumbing.models.windows import Prediction
from plumbing.training.visualization import LEGEND_LINE_HEIGHT, TILE_SIZE, TITLE_WIDTH
from tools import predict
from tools.scores import Scores
from tools.trained_run import TrainedRun

from .helpers import create_classification_directory, create_segmentation_directory, raises_usage_error, train_script


def read_csv(path):
    return list(csv.reader(Path(path).read_text("utf-8-sig").splitlines()))


def score_images(dataset, **images):
    """Each image is its true labels, its predicted classes and a confidence."""
    scores = Scores(TrainedRun(None, Classes([*"abc"], [0, 1, 2]), common.Settings(dataset=dataset, device="cpu")))
    for name, (labels, classes, confidence) in images.items():
        classes = torch.tensor(classes)
        prediction = Prediction(classes, torch.full(classes.shape, confidence))
        scores.add_image(Example(name, Path(f"{name}.png")), prediction, torch.tensor(labels))
    return scores


def test_class_scores_follow_their_definitions():
    scores = score_images("voc", good=([[0, 0, IGNORE]], [[0, 0, 2]], 0.5), bad=([[0, 0, 1, 1]], [[1, 1, 1, 0]], 0.5))
    assert scores.tabulate_confusion()[1:] == [["a", "2", "2", "0"], ["b", "1", "1", "0"], ["c", "0", "0", "0"]]
    assert scores.tabulate_classes() == [
        ["class", "IoU (%)", "Dice (%)", "precision (%)", "recall (%)"],
        ["a", "40.00", "57.14", "66.67", "50.00"],
        ["b", "25.00", "40.00", "33.33", "50.00"],
        ["c", "n/a", "n/a", "n/a", "n/a"],
        ["mean", "32.50", "48.57", "50.00", "50.00"],
    ]
    assert scores.tabulate_images()[1:] == [["bad.png", "12.50", "0.5000"], ["good.png", "100.00", "0.5000"]]


def test_a_class_that_is_never_predicted_counts_as_0_in_the_mean_precision():
    rows = score_images("voc", image=([[0, 1]], [[0, 0]], 0.5)).tabulate_classes()
    assert [row[3] for row in rows[1:]] == ["50.00", "n/a", "n/a", "25.00"]


def test_the_most_confident_mistake_is_the_worst():
    scores = score_images("mnist", correct=(0, 0, 0.99), unsure=(0, 1, 0.4), confident=(1, 2, 0.9))
    assert [image.example.name for image in scores.sort_images()] == ["confident", "unsure", "correct"]


@pytest.mark.parametrize("dataset", ["shapes-cls", "holdout"])
def test_a_run_alone_is_scored_on_its_validation_images(tmp_path, dataset):
    pytest.importorskip("matplotlib")
    if dataset == "holdout":
        dataset = create_segmentation_directory(tmp_path / "d", splits=[("train", 10)])
    run = train_script(dual_teacher, dataset, "--out run")
    predict.main(["run", "--device", "cpu"])
    saved = json.loads(Path("run/scores.json").read_text())
    assert (saved["score"], saved["images"]) == (run.result["score"], len(run.data.val))
    assert len(read_csv("run/scores/images.csv")) == 1 + len(run.data.val)
    expected = {"classes.csv", "classes.md", "classes.tex", "confusion.csv", "confusion.png", "images.csv", "worst.png"}
    assert {path.name for path in Path("run/scores").iterdir()} == expected


def test_names_stay_text_in_the_report(tmp_path):
    root = create_classification_directory(tmp_path / "d", class_names=("=1+1", "a_b|$c$"))
    train_script(mean_teacher, root, "--out run")
    predict.main(["run"])
    assert read_csv("run/scores/confusion.csv")[0][1] == read_csv("run/scores/classes.csv")[1][0] == "'=1+1"
    assert "'=1+1/0.png" in [row[0] for row in read_csv("run/scores/images.csv")]
    assert r"a\_b\textbar{}\$c\$" in Path("run/scores/classes.tex").read_text()
    assert r"a_b\|\$c\$" in Path("run/scores/classes.md").read_text()


def test_a_directory_of_the_user_is_not_replaced_by_the_report(dataset_directory):
    train_script(dual_teacher, dataset_directory, "--out run")
    Path("out/scores").mkdir(parents=True)
    with raises_usage_error("would replace your own files"):
        predict.main(["run", "--out", "out", "--overwrite"])


def test_a_confidence_map_is_the_top_probability(dataset_directory):
    run = train_script(dual_teacher, dataset_directory, "--out run --lr 0.01")
    predict.main(["run", "--out", "out", "--confidence", "--device", "cpu"])
    logits = common.predict_logits(run.state["student"], run.data.normalize, next(iter(run.data.val_batches)))
    with Image.open("out/val0.confidence.png") as image:
        np.testing.assert_allclose(np.asarray(image) / 255, logits[0].softmax(0).amax(0), atol=0.004)


def test_the_legend_has_the_color_of_each_class_in_the_pictures():
    run = train_script(dual_teacher, "shapes-seg", "--out run")
    with Image.open("run/samples.png") as grid:
        legend = np.asarray(grid)[-TILE_SIZE:, TITLE_WIDTH + 8]  # one column of pixels, through the color swatches
    colors = legend[10::LEGEND_LINE_HEIGHT][: run.data.class_count]
    assert colors.tolist() == run.data.classes.create_palette().tolist()
