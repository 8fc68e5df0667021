"""The types that the parts of a run share."""

import time
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import nn

from ..config import BaseSettings
from ..data.classes import Classes
from ..data.examples import Example
from ..data.loading import Batch
from ..models.windows import Prediction


class TrainingData(Protocol):
    """What a run needs of `common.Data`."""

    config: BaseSettings
    device: torch.device
    classes: Classes
    labeled: list[Example]
    unlabeled: list[Example]
    val: list[Example]
    pretraining_digests: frozenset[int]  # of the images that the run given as --weights was trained on
    normalize: Any

    def evaluate(self, network: nn.Module) -> Any: ...

    def predict_labels(self, network: nn.Module, batch: Batch) -> Prediction: ...


@dataclass
class History:
    """What a run has measured so far, including before an interruption."""

    rows: list[dict[str, float]] = field(default_factory=list)  # of log.csv: one per finished epoch
    per_class: list[float] = field(default_factory=list)  # the reported network's latest scores
    start_time: float = field(default_factory=time.perf_counter)

    @property
    def elapsed_seconds(self) -> float:
        return time.perf_counter() - self.start_time
