"""A faster atrous convolution for the CPU."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class AtrousConv2d(nn.Conv2d):
    """A 3×3 convolution without bias, whose padding equals its dilation.

    On a small feature map most kernel taps read only padding, and PyTorch's CPU kernels multiply those zeros too.
    Here each tap is one matrix product over the pixels that it reaches.
    """

    def forward(self, x: Tensor) -> Tensor:
        _, _, height, width = x.shape
        if not x.is_cpu or torch.compiler.is_exporting() or max(height, width) >= 2 * self.dilation[0]:
            return super().forward(x)

        pixels = x.permute(0, 2, 3, 1)
        taps = self.weight.permute(0, 2, 3, 1).flatten(1, 2).unbind(1)
        offsets = itertools.product([-self.dilation[0], 0, self.dilation[0]], repeat=2)
        terms = []
        for tap, (row_offset, column_offset) in zip(taps, offsets, strict=True):
            if abs(row_offset) < height and abs(column_offset) < width:
                top, bottom = max(row_offset, 0), max(-row_offset, 0)
                left, right = max(column_offset, 0), max(-column_offset, 0)
                product = F.linear(pixels[:, top : height - bottom, left : width - right], tap)
                terms.append(F.pad(product, (0, 0, right, left, bottom, top)))
        return torch.stack(terms).sum(0).permute(0, 3, 1, 2)


def accelerate_atrous_convolutions(aspp: nn.Module) -> None:
    """The parameters and their names are unchanged, and so are the outputs, except for rounding."""
    for layer in aspp.modules():
        if isinstance(layer, nn.Conv2d) and layer.dilation != (1, 1):
            layer.__class__ = AtrousConv2d
