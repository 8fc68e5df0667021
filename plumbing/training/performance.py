"""Speed-ups that do not change what a step computes."""

import ctypes
import platform
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm

from ..config import MIN_COMPILE_STEPS, BaseSettings

M_TRIM_THRESHOLD = -1  # from malloc.h
M_MMAP_THRESHOLD = -3


def retain_freed_memory() -> None:
    """By default glibc returns large blocks to the system, and a CPU step spends its time on page faults."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, 2**30)
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 2**25)


def should_compile(config: BaseSettings, step_count: int) -> bool:
    is_long_gpu_run = config.device.startswith("cuda") and step_count >= MIN_COMPILE_STEPS
    if config.eager or not {"auto": is_long_gpu_run, "on": True, "off": False}[config.compile]:
        return False
    torch.compiler.reset()  # earlier runs in this process would count toward the recompilation limit
    try:
        torch.compile(lambda x: x + 1)(torch.zeros(2, device=config.device))
    except Exception:  # no Triton, no C compiler, an old GPU, ...
        print("torch.compile does not work on this machine: running without it.")
        return False
    return True


class Compiler:
    """torch.compile for a run's functions. If one fails to compile, all of them run uncompiled from then on."""

    def __init__(self, enabled: bool) -> None:
        self.enabled = enabled

    def compile_function(self, function: Callable[..., Any]) -> Callable[..., Any]:
        if not self.enabled:
            return function
        torch._functorch.config.force_non_lazy_backward_lowering = True  # else it could fail in backward()
        compiled = torch.compile(function, fullgraph=True, dynamic=False)

        def call_with_fallback(*args: Any, **kwargs: Any) -> Any:
            try:
                if self.enabled:
                    return compiled(*args, **kwargs)
            except torch._dynamo.exc.TorchDynamoException as error:
                cause = str(error).strip().partition("\n")[0]
                tqdm.write(f"torch.compile failed on {function.__name__} ({cause}): running without it.")
                self.enabled = False
            return function(*args, **kwargs)

        return call_with_fallback


@contextmanager
def evaluation_mode(network: nn.Module) -> Iterator[None]:
    """network.eval(), without cuDNN autotuning, which would repeat for every image size."""
    was_training = network.training
    was_autotuning = torch.backends.cudnn.benchmark
    network.eval()
    torch.backends.cudnn.benchmark = False
    try:
        yield
    finally:
        network.train(was_training)
        torch.backends.cudnn.benchmark = was_autotuning


@torch.no_grad()
def update_ema(averages: Iterable[Tensor], values: Iterable[Tensor], decay: Tensor) -> None:
    """average ← decay·average + (1 − decay)·value for each pair, in a few kernel launches."""
    pairs = [
        (average, value)
        for average, value in zip(averages, values, strict=True)
        if value.requires_grad or not isinstance(value, nn.Parameter)  # a frozen parameter equals its average
    ]
    weight = 1 - decay
    if weight.is_cpu:  # there is no launch overhead, and the differences below would allocate memory
        for average, value in pairs:
            average.lerp_(value, weight)
        return

    averages, values = zip(*pairs, strict=True)
    differences = torch._foreach_sub(values, averages)
    torch._foreach_mul_(differences, weight)
    torch._foreach_add_(averages, differences)
