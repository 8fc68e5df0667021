"""The confusion matrix."""

import torch
from torch import Tensor

from ..config import BaseSettings
from ..data.classes import IGNORE
from ..models.windows import Prediction

CHUNK_SIZE = 2**22  # pixels; the int64 indices of a whole large image would take too much memory


class ConfusionMatrix:
    """Counts over all images, separately for predictions below and above the confidence threshold."""

    def __init__(self, class_count: int, config: BaseSettings) -> None:
        self.class_count = class_count
        self.threshold = config.threshold
        self.counts = torch.zeros(2, class_count, class_count, dtype=torch.long, device=config.device)

    def update(self, prediction: Prediction, labels: Tensor) -> None:
        chunks = [tensor.flatten().split(CHUNK_SIZE) for tensor in (*prediction, labels)]
        for classes, confidence, targets in zip(*chunks, strict=True):
            is_confident = confidence >= self.threshold
            indices = (is_confident * self.class_count + targets.long()) * self.class_count + classes
            indices = indices.where(targets != IGNORE, self.counts.numel())  # an extra bin, dropped below
            self.counts += indices.bincount(minlength=self.counts.numel() + 1)[:-1].view_as(self.counts)

    def get_counts(self, confident_only: bool = False) -> Tensor:
        """[true class, predicted class]"""
        return (self.counts[1] if confident_only else self.counts.sum(0)).cpu().double()
