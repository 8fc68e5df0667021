"""A user's own nn.Module, as a backbone."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor, nn

from ..errors import UsageError

NetworkFactory = Callable[[int], nn.Module]  # takes the class count
SIZE_MULTIPLE = 16  # inputs are padded to this, so that skip connections match at any image size


class CustomNetwork(nn.Module):
    """It returns logits instead of features, and has no blocks for stochastic depth."""

    def __init__(self, factory: NetworkFactory, class_count: int, segmentation: bool) -> None:
        super().__init__()
        if isinstance(factory, nn.Module):
            raise UsageError(f"pass the class {type(factory).__name__}, not an instance. It gets the class count.")
        self.net = factory(class_count)
        self.name = getattr(factory, "__name__", type(self.net).__name__)
        self.class_count = class_count
        self.segmentation = segmentation
        self.blocks: list[nn.Module] = []

    def forward(self, x: Tensor, branch_scales: Tensor | None = None) -> list[Tensor]:
        height, width = x.shape[2:]
        if self.segmentation:
            x = F.pad(x, [0, -width % SIZE_MULTIPLE, 0, -height % SIZE_MULTIPLE])
        logits = self.net(x.contiguous())  # a plain module may call view()

        expected_rank = 4 if self.segmentation else 2
        if not isinstance(logits, Tensor) or logits.dim() != expected_rank or logits.shape[1] != self.class_count:
            shape = f"[B, {self.class_count}, H, W]" if self.segmentation else f"[B, {self.class_count}]"
            raise UsageError(f"{self.name} must return logits of shape {shape}.")
        if self.segmentation:
            logits = F.interpolate(logits, x.shape[2:], mode="bilinear")[:, :, :height, :width]
        return [logits]
