"""The data sets, network and tensors of the stored runs. It imports no project code, so every release can use it.

The runs in runs.tar.xz depend on every value here: after a change, run generate.py again.
"""

from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.utils._pytree import keystr, tree_map_with_path

IMAGE_SHAPE = 24, 32


class TinyNetwork(nn.Conv2d):
    def __init__(self, class_count):
        super().__init__(3, class_count, kernel_size=1)


def save_bitmap(pixels, path):
    """Format 2 stores a hash of each file. BMP is uncompressed, so its bytes do not depend on the zlib version."""
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels.astype(np.uint8)).save(path.with_suffix(".bmp"))


def create_datasets(root):
    """segmentation/ and classification/ have no validation directory, so a run holds out training images."""
    rng = np.random.RandomState(0)  # unlike default_rng, its stream is the same in every NumPy version

    def create_image():
        return rng.randint(256, size=(3, 4, 3)).repeat(8, 0).repeat(8, 1)

    for index in range(15):
        mask = (np.indices(IMAGE_SHAPE)[1] + index) // 8 % 3
        save_bitmap(create_image(), root / "segmentation/train/images" / f"image{index}")
        save_bitmap(mask, root / "segmentation/train/masks" / f"image{index}")
        save_bitmap(create_image(), root / "classification/train" / ("cat" if index < 7 else "dog") / f"image{index}")
    for index in range(2):
        save_bitmap(create_image(), root / "segmentation/unlabeled" / f"unlabeled{index}")
        save_bitmap(create_image(), root / "inputs" / f"input{index}")


def fill_checkpoint(template_path, checkpoint_path):
    """Replace each meta tensor, which has a shape and strides but no data, with seeded values."""
    rng = np.random.RandomState(0)

    def fill_tensor(key_path, tensor):
        if not isinstance(tensor, torch.Tensor) or not tensor.is_meta:
            return tensor
        if tensor.dtype == torch.uint8:
            return torch.Generator().manual_seed(0).get_state()

        name = keystr(key_path)
        values = rng.standard_normal(tensor.shape)
        if "exp_avg" in name:  # Adam's moments, of which the second must be positive
            values = 0.01 * np.abs(values)
        elif tensor.dim() == 4:  # a kernel: zero mean, so that no class dominates, and He scaling
            values = (values - values.mean((1, 2, 3), keepdims=True)) * (2 / values[0].size) ** 0.5
        else:
            values = 0.01 * values + ("weight" in name or "running_var" in name)
        return torch.empty_like(tensor, device="cpu").copy_(torch.from_numpy(values))

    torch.save(tree_map_with_path(fill_tensor, torch.load(Path(template_path))), checkpoint_path)
