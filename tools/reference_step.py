"""Mean Teacher's and Dual Teacher's steps as they are conventionally written, for tools.benchmark to time.

A DataLoader applies torchvision's transforms to one image at a time. The step is eager, in fp32 and channels-first,
and its teacher is updated parameter by parameter. The networks, batch sizes and files are the scripts' own.
"""

import copy
import itertools
import json
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, RandomSampler
from torchvision import tv_tensors
from torchvision.transforms import v2

import common
from common import IGNORE, Data, Example, Network
from plumbing.models.transformer import IMAGENET_MEAN_STD

from . import variant
from .step_timer import UNTIMED_STEPS, get_synchronized_time

Transform = Callable[[Example], Any]
NORMALIZE = v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(*IMAGENET_MEAN_STD)])


class TransformedDataset(Dataset[Any]):
    def __init__(self, examples: list[Example], transform: Transform) -> None:
        self.examples = examples
        self.transform = transform

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, index: int) -> Any:
        return self.transform(self.examples[index])


class TwoViewTransform:
    def __init__(self, crop: int) -> None:
        self.noise = v2.Compose([v2.RandomCrop(crop, 2, padding_mode="reflect"), v2.RandomHorizontalFlip(), NORMALIZE])

    def __call__(self, example: Example) -> tuple[Tensor, Tensor, Any]:
        image = Image.fromarray(example.image)  # type: ignore[arg-type]
        return self.noise(image), self.noise(image), IGNORE if example.label is None else example.label


class WeakStrongTransform:
    def __init__(self, crop: int, size: int) -> None:
        random_crop = v2.RandomCrop(crop, pad_if_needed=True, fill={tv_tensors.Mask: 255, "others": 0})
        self.weak = v2.Compose([v2.RandomResize(size * 3 // 8, size * 3 // 2), random_crop, v2.RandomHorizontalFlip()])
        jitter = v2.RandomApply([v2.ColorJitter(0.5, 0.5, 0.5, 0.25)], 0.8)
        self.strong = v2.Compose([jitter, v2.RandomGrayscale(0.2), v2.RandomApply([v2.GaussianBlur(9)], 0.5)])

    def __call__(self, example: Example) -> tuple[Tensor, Tensor]:
        image = Image.open(str(example.image)).convert("RGB")
        if isinstance(example.label, Path):
            image, mask = self.weak(image, tv_tensors.Mask(Image.open(example.label)))
            return NORMALIZE(image), mask[0].long()
        image = self.weak(image)
        return NORMALIZE(image), NORMALIZE(self.strong(image))


def iterate_batches(examples: list[Example], transform: Transform, data: Data) -> Iterator[list[Tensor]]:
    dataset = TransformedDataset(examples, transform)
    sampler = RandomSampler(dataset, replacement=True, num_samples=10**7)
    config = data.config
    is_cuda = data.device.type == "cuda"
    for batch in DataLoader(
        dataset, config.batch_size, sampler=sampler, num_workers=config.workers, pin_memory=is_cuda
    ):
        yield [tensor.to(data.device) for tensor in batch]


def compute_logits(network: Network, images: Tensor, branch_scales: Tensor | None = None) -> Tensor:
    logits = network.last(network.head(*network.backbone(images, branch_scales)))
    return common.resize_maps(logits, images.shape[2:]) if network.segmentation else logits.flatten(1)


def update_networks(loss: Tensor, optimizer: torch.optim.Optimizer, student: nn.Module, teacher: nn.Module) -> float:
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    for average, parameter in zip(teacher.parameters(), student.parameters(), strict=True):
        average.data.mul_(0.99).add_(parameter.data, alpha=0.01)
    return loss.item()


def train_mean_teacher(data: Data, student: Network, teacher: Network) -> Iterator[float]:
    optimizer = torch.optim.Adam(student.parameters(), data.config.lr)
    for first, second, labels in iterate_batches(
        data.labeled + data.unlabeled, TwoViewTransform(data.config.crop), data
    ):
        logits = compute_logits(student, first + 0.15 * torch.randn_like(first))
        with torch.no_grad():
            targets = compute_logits(teacher, second + 0.15 * torch.randn_like(second)).softmax(1)
        supervised = F.cross_entropy(logits, labels, reduction="sum") / len(labels)
        yield update_networks(supervised + F.mse_loss(logits.softmax(1), targets), optimizer, student, teacher)


def train_dual_teacher(data: Data, student: Network, teacher: Network) -> Iterator[float]:
    optimizer = torch.optim.AdamW(student.parameters(), data.config.lr)
    transform = WeakStrongTransform(data.config.crop, data.config.size)
    loaders = iterate_batches(data.labeled, transform, data), iterate_batches(data.unlabeled, transform, data)
    for (images, labels), (weak, strong) in zip(*loaders, strict=True):
        with torch.no_grad():
            confidence, predictions = compute_logits(teacher.eval(), weak).softmax(1).max(1)
        pseudo_labels = predictions.where(confidence >= data.config.threshold, IGNORE)
        box = common.sample_box_mask(weak, 0.02, 0.4) > 0
        mixed_labels = pseudo_labels.roll(1, 0).where(box, pseudo_labels)
        branch_scales = (torch.rand(len(weak), student.block_count, device=data.device) > 0.05) / 0.95

        loss = F.cross_entropy(compute_logits(student, images), labels, ignore_index=255)
        strong_logits = compute_logits(student, strong.roll(1, 0).where(box[:, None], strong))
        loss += F.cross_entropy(strong_logits, mixed_labels, reduction="none").mean()
        loss += (
            0.2 * F.cross_entropy(compute_logits(student, weak, branch_scales), pseudo_labels, reduction="none").mean()
        )
        yield update_networks(loss, optimizer, student, teacher)


def main() -> None:
    script, config = variant.parse_command(sys.argv[2:])
    data = common.load_data(config)
    student = common.build_network(config, data).to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]
    torch.backends.cudnn.benchmark = True
    train = {"mean_teacher": train_mean_teacher, "dual_teacher": train_dual_teacher}[script.__name__]

    steps = train(data, student, copy.deepcopy(student))
    list(itertools.islice(steps, UNTIMED_STEPS))
    start_time = get_synchronized_time()
    step_count = len(list(itertools.islice(steps, config.steps_per_epoch - UNTIMED_STEPS)))
    Path(sys.argv[1]).write_text(json.dumps({"step": (get_synchronized_time() - start_time) / step_count}))


if __name__ == "__main__":
    with common.handle_usage_errors():
        main()
