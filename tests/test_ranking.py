import csv
from pathlib import Path

import numpy as np
import pytest
import torch

import mean_teacher
from tools import predict
from tools.ranking import select_representatives

from .helpers import create_classification_directory, raises_usage_error, save_image, train_script


def test_cluster_centers_come_first_and_no_index_repeats():
    features = torch.tensor([0.0, 1, 2, 3, 4, 100, 101, 102, 1000])[:, None]
    assert select_representatives(features[:8], 2) == [2, 6]
    assert sorted(select_representatives(features, 99)) == list(range(9))


@pytest.mark.parametrize("is_segmentation", [False, True])
def test_the_ranking_has_one_image_of_each_group_of_copies(tmp_path, dataset_directory, is_segmentation):
    dataset = dataset_directory if is_segmentation else create_classification_directory(tmp_path / "d")
    train_script(mean_teacher, dataset, "--out run")
    for index, (name, color) in enumerate([("=red", (255, 0, 0))] * 4 + [("blue", (0, 0, 255))] * 2):
        save_image(np.full((40, 50 + index % 2, 3), color, np.uint8), Path("new", f"{name}{index}.png"))

    for flags in [], ["--overwrite"]:
        predict.main(["run", "new", "--out", "out", "--rank", "2", *flags])
    rows = list(csv.DictReader(Path("out/ranking.csv").read_text().splitlines()))
    assert [(row["rank"], row["file"][:-5]) for row in rows] == [("1", "'=red"), ("2", "blue")]
    with raises_usage_error("--rank needs images without labels"):
        predict.main(["run", "--out", "other", "--rank", "2"])
