"""Which images to label next: those that together represent the unlabeled images best, in the network's features."""

import copy

import torch
from torch import Tensor

import common
from common import Example
from plumbing.data.loading import BatchDecoder
from plumbing.data.sampling import shuffle_examples
from plumbing.models.windows import get_window_side

from .trained_run import TrainedRun

MAX_CANDIDATE_COUNT = 3000  # a larger set is sampled, because the selection compares every pair


def compute_features(run: TrainedRun, examples: list[Example]) -> Tensor:
    """[N, channels]: the mean of each image's last feature map."""
    normalize, network = run.model
    config = copy.copy(run.config)
    config.size = min(config.size, get_window_side(len(run.classes.names), config))  # each image takes one pass

    features: dict[int, Tensor] = {}
    for batch in BatchDecoder(examples, run.classes, config, training=False).iterate_by_size():
        images = normalize(common.to_float_images(batch.images.to(config.device)))
        maps = network.encode(images)[-1].float()  # type: ignore[operator]
        features.update(zip(batch.indices.tolist(), maps.reshape(*maps.shape[:2], -1).mean(2).cpu(), strict=True))
    return torch.stack([features[index] for index in range(len(examples))])


def select_representatives(features: Tensor, count: int) -> list[int]:
    """Greedy facility location: each index most reduces the sum of distances to the nearest selected row."""
    distances = torch.cdist(features, features)
    nearest_distances = distances.mean().repeat(len(features))  # the cap keeps outliers from deciding the first ones
    selected: list[int] = []
    for _ in range(min(count, len(features))):
        gains = (nearest_distances - distances).clamp_(min=0).sum(1)
        gains[selected] = -1
        selected.append(int(gains.argmax()))
        nearest_distances = nearest_distances.minimum(distances[selected[-1]])
    return selected


def rank_examples(run: TrainedRun, examples: list[Example], count: int) -> list[Example]:
    candidates = shuffle_examples(examples, run.config.seed)[:MAX_CANDIDATE_COUNT]
    return [candidates[index] for index in select_representatives(compute_features(run, candidates), count)]
