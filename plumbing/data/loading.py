"""From examples to uint8 batches on the device. Augmentation follows, in `common`."""

import math
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..config import BaseSettings
from .classes import IGNORE, Classes
from .examples import Example
from .images import IntensityRange, Size, limit_size, read_image

MAX_CACHE_BYTES = 2**29  # a smaller decoded training set is cached on the device
BYTES_PER_PIXEL = 5  # uint8 RGB and an int16 label
MAX_PREFETCH_PIXELS = 2**25  # limits the thread count for large validation images
PREFETCH_FACTOR = 2  # batches in flight per thread


class Batch(NamedTuple):
    images: Tensor  # [B, H, W, 3] uint8, padded at the right and the bottom
    labels: Tensor  # [B] or [B, H, W]; IGNORE where there is no label
    sizes: Tensor  # [B, 2]: each image's width and height, without padding
    indices: Tensor  # [B]: each image's index in the data set

    def to(self, device: torch.device) -> "Batch":
        return Batch(*(tensor.to(device, non_blocking=device.type == "cuda") for tensor in self))


def prefetch_batches(
    decode: Callable[[Sequence[int]], Batch], index_lists: Iterable[Sequence[int]], thread_count: int
) -> Iterator[Batch]:
    """Like map(decode, index_lists), but computed ahead in threads. Pillow releases the GIL while it decodes."""
    executor = ThreadPoolExecutor(thread_count, thread_name_prefix="decode")
    pending: deque[Future[Batch]] = deque()
    try:
        for indices in index_lists:
            pending.append(executor.submit(decode, indices))
            if len(pending) > PREFETCH_FACTOR * thread_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        executor.shutdown(cancel_futures=True)


class BatchDecoder:
    """Decodes the examples at given indices into a Batch on the CPU.

    With `training`, masks are downscaled with their images and every batch has the same shape, as a CUDA graph
    requires. Otherwise masks keep their original size.
    """

    def __init__(self, examples: list[Example], classes: Classes, config: BaseSettings, training: bool) -> None:
        self.examples = examples
        self.classes = classes
        self.config = config
        self.training = training
        self.segmentation = config.segmentation
        self.device = torch.device(config.device)
        self.sizes = [self.get_input_size(example) for example in examples]
        self.padded_size = np.max(self.sizes, axis=0)

        has_files = any(isinstance(example.image, Path) for example in examples)
        self.thread_count = config.workers if has_files else 0
        if self.segmentation and not training:  # each thread holds several full-size masks
            max_pixels = max(math.prod(example.size) for example in examples)
            self.thread_count = min(self.thread_count, MAX_PREFETCH_PIXELS // max_pixels)

        # Tiles are sliced from a cache of their images. A lock per image keeps threads from all decoding the same one.
        self.parent_locks = {example.parent: threading.Lock() for example in examples if example.parent}
        max_parent_pixels = max((math.prod(self.get_input_size(parent)) for parent in self.parent_locks), default=1)
        self.parents_per_block = max(1, MAX_CACHE_BYTES // 2 // (BYTES_PER_PIXEL * max_parent_pixels))
        self.decode_parent = lru_cache(3 * self.parents_per_block)(self.decode_example)

    def get_input_size(self, example: Example) -> Size:
        if self.segmentation:
            return limit_size(example.size, self.config.size)
        return self.config.crop, self.config.crop

    def decode_example(self, example: Example) -> tuple[np.ndarray, np.ndarray]:
        """The image, and its class indices: a scalar, or [H, W]."""
        if example.parent:
            with self.parent_locks[example.parent]:
                image, label = self.decode_parent(example.parent)
            return image[example.region], label[example.region] if label.ndim else label

        size = self.get_input_size(example)
        intensity_range = IntensityRange(self.config.black, self.config.white)
        image = read_image(example.image, size, intensity_range, self.config.center_crop and not self.segmentation)
        return image, self.classes.read_label(example, size if self.training else example.size)

    def decode_batch(self, indices: Sequence[int]) -> Batch:
        """Without `training`, all examples at `indices` must have the same size."""
        width, height = self.padded_size if self.training else self.sizes[indices[0]]
        mask_shape = (height, width) if self.training else self.examples[indices[0]].size[::-1]
        label_shape = mask_shape if self.segmentation else ()
        images = np.zeros((len(indices), height, width, 3), np.uint8)
        labels = np.full((len(indices), *label_shape), IGNORE, np.int16)

        for row, index in enumerate(indices):
            image, label = self.decode_example(self.examples[index])
            images[row, : image.shape[0], : image.shape[1]] = image
            if label.ndim:
                labels[row, : label.shape[0], : label.shape[1]] = label
            else:
                labels[row] = label

        sizes = [self.sizes[index] for index in indices]
        return Batch(torch.as_tensor(images), torch.as_tensor(labels), torch.as_tensor(sizes), torch.as_tensor(indices))

    def decode_pinned_batch(self, indices: Sequence[int], device_index: int) -> Batch:
        """Pinned memory allows an asynchronous copy to the GPU."""
        batch = self.decode_batch(indices)
        with torch.cuda.device(device_index):  # the current device is thread-local, and 0 in a new thread
            return Batch(*(tensor.pin_memory() for tensor in batch))

    def iterate_batches(self, index_lists: Iterable[Sequence[int]]) -> Iterator[Batch]:
        """Yield a Batch on the CPU for each list of indices, in order."""
        decode: Callable[[Sequence[int]], Batch] = self.decode_batch
        if self.device.type == "cuda":
            device_index = torch.cuda.current_device() if self.device.index is None else self.device.index
            decode = partial(self.decode_pinned_batch, device_index=device_index)

        if self.thread_count:
            yield from prefetch_batches(decode, index_lists, self.thread_count)
        else:
            yield from map(decode, index_lists)

    def iterate_by_size(self) -> Iterator[Batch]:
        """Yield every example once, batched with others of the same size so that none is padded."""
        groups: dict[Size, list[int]] = {}
        for index, example in enumerate(self.examples):
            size = example.size if self.segmentation else self.sizes[index]
            groups.setdefault(size, []).append(index)

        max_input_pixels = 2**21 if self.device.type == "cuda" else 2**17
        if self.segmentation:
            max_input_pixels = min(max_input_pixels, 2**25 // len(self.classes.names))  # a logit per pixel and class

        index_lists = []
        for size, indices in groups.items():
            input_pixels = math.prod(self.sizes[indices[0]])
            batch_size = max(1, min(max_input_pixels // input_pixels, 2**21 // math.prod(size), 500))
            index_lists += [indices[start : start + batch_size] for start in range(0, len(indices), batch_size)]
        return self.iterate_batches(index_lists)


class ImageStore:
    """The training images: cached on the device if they fit in MAX_CACHE_BYTES, else decoded on demand."""

    def __init__(self, examples: list[Example], classes: Classes, config: BaseSettings) -> None:
        self.decoder = BatchDecoder(examples, classes, config, training=True)
        self.device = self.decoder.device

        self.cached_batch: Batch | None = None
        if len(examples) * math.prod(self.decoder.padded_size) * BYTES_PER_PIXEL < MAX_CACHE_BYTES:
            index_lists = [indices.tolist() for indices in torch.arange(len(examples)).split(64)]
            batches = [batch.to(self.device) for batch in self.decoder.iterate_batches(index_lists)]
            self.cached_batch = Batch(*map(torch.cat, zip(*batches, strict=True)))

    def shuffle_indices(self, indices: range, seed: Sequence[int]) -> np.ndarray:
        """A permutation. Tiles are shuffled within random blocks of images, so that a pass decodes each image once."""
        rng = np.random.default_rng(seed)
        order = indices.start + rng.permutation(len(indices))
        if self.cached_batch is not None or not self.decoder.parent_locks:
            return order

        parents = [self.decoder.examples[index].parent for index in order]
        distinct_parents = dict.fromkeys(parents)
        blocks = rng.permutation(len(distinct_parents)) // self.decoder.parents_per_block
        block_by_parent = dict(zip(distinct_parents, blocks, strict=True))
        return order[np.argsort([block_by_parent[parent] for parent in parents], kind="stable")]

    def get_first(self, count: int) -> Batch:
        """The first `count` examples, or all if there are fewer, on the device."""
        if self.cached_batch is not None:
            return Batch(*(tensor[:count] for tensor in self.cached_batch))
        indices = range(min(count, len(self.decoder.examples)))
        return self.decoder.decode_batch(indices).to(self.device)

    def iterate_batches(self, order: np.ndarray) -> Iterator[Batch]:
        """Yield a Batch on the device for each row of `order`, which is [steps, B] indices."""
        if self.cached_batch is not None:
            for indices in torch.from_numpy(order).to(self.device):
                yield Batch(*(tensor.index_select(0, indices) for tensor in self.cached_batch))
        else:
            for batch in self.decoder.iterate_batches(order.tolist()):
                yield batch.to(self.device)


class ValidationLoader:
    """An iterable that decodes its batches again on every pass."""

    def __init__(self, decoder: BatchDecoder) -> None:
        self.decoder = decoder

    def __iter__(self) -> Iterator[Batch]:
        return self.decoder.iterate_by_size()


def create_validation_batches(val: list[Example], classes: Classes, config: BaseSettings) -> Iterable[Batch]:
    """A re-iterable of batches: cached on the device if they are small enough, else on the CPU."""
    decoder = BatchDecoder(val, classes, config, training=False)
    pixel_count = sum(math.prod(example.size) if config.segmentation else config.crop**2 for example in val)
    if pixel_count * BYTES_PER_PIXEL < MAX_CACHE_BYTES / 4:
        return [batch.to(decoder.device) for batch in decoder.iterate_by_size()]
    return ValidationLoader(decoder)
