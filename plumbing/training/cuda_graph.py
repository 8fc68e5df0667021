"""Capturing a whole training step as one CUDA graph."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..data.loading import Batch
from ..errors import UsageError

StepFunction = Callable[..., dict[str, Any]]
WARMUP_STEPS = 3  # real steps before a capture, in which PyTorch compiles, autotunes and allocates


def make_capturable(optimizer: torch.optim.Optimizer, device: torch.device) -> bool:
    """Prepare the optimizer for a CUDA graph, and return whether its step can be captured."""
    capturable = device.type == "cuda" and bool(optimizer.defaults.get("fused"))
    for group in optimizer.param_groups:
        group["capturable"] = capturable
        if group.get("momentum") and group.get("fused"):
            for parameter in group["params"]:  # fused SGD leaves these unset if GradScaler skips the first step
                optimizer.state[parameter].setdefault("momentum_buffer", torch.zeros_like(parameter))
    warnings.filterwarnings("ignore", "This instance was constructed with capturable=True")  # in the warm-up steps
    return capturable


class GraphedStep:
    """Captures a step's kernels once, and then replays them without running Python.

    A replay reads the addresses that the capture read, so the batch and each float or tensor argument are copied
    into fixed tensors. All other arguments and Adam's betas are static: a change triggers a new capture.
    """

    def __init__(self, step: StepFunction, optimizer: torch.optim.Optimizer, capture: bool) -> None:
        self.step = step
        self.optimizer = optimizer
        self.stream = torch.cuda.Stream() if capture else None
        self.static_arguments: dict[str, Any] = {}
        self.betas: list[Any] = []
        self.inputs: dict[str, Tensor] = {}
        self.outputs: dict[str, Any] = {}
        self.graph: torch.cuda.CUDAGraph | None = None
        self.change_counts: dict[str, int] = {}  # per int argument: consecutive steps in which it changed

    def __call__(self, batch: Batch, **arguments: Any) -> dict[str, Any]:
        tensor_arguments = {name: value for name, value in arguments.items() if isinstance(value, float | Tensor)}
        static_arguments = {name: value for name, value in arguments.items() if name not in tensor_arguments}
        betas = [group.get("betas") for group in self.optimizer.param_groups]
        self.reject_counters(static_arguments)
        if static_arguments != self.static_arguments or betas != self.betas:
            self.static_arguments = static_arguments
            self.betas = betas
            self.reset_graph(batch, tensor_arguments)
        self.copy_inputs(batch, tensor_arguments)

        self.call_count += 1
        if self.stream is None:
            return self.run_step()
        if self.call_count <= WARMUP_STEPS:
            return self.run_warmup_step(self.stream)
        if self.graph is None:
            self.graph = torch.cuda.CUDAGraph()
            # thread_local: decoding threads may pin memory during the capture.
            with torch.cuda.graph(self.graph, stream=self.stream, capture_error_mode="thread_local"):
                self.outputs = self.run_step()
        self.graph.replay()
        return self.outputs

    def reject_counters(self, static_arguments: dict[str, Any]) -> None:
        for name, value in static_arguments.items():
            changed = isinstance(value, int) and value != self.static_arguments.get(name)
            self.change_counts[name] = self.change_counts.get(name, 0) + 1 if changed else 0
            if self.change_counts[name] > WARMUP_STEPS:
                raise UsageError(
                    f"the step's argument {name} is an int that changes at every step, so no CUDA graph could be "
                    f"replayed. Pass float({name}), which arrives as a tensor."
                )

    def reset_graph(self, batch: Batch, tensor_arguments: dict[str, float | Tensor]) -> None:
        device = batch.indices.device
        self.call_count = 0
        self.graph = None
        self.outputs = {}
        self.batch = Batch(*(tensor.clone() for tensor in batch))
        self.inputs = {name: torch.as_tensor(value, device=device).clone() for name, value in tensor_arguments.items()}
        torch.cuda.empty_cache()  # releases the old graph's memory pool

    def copy_inputs(self, batch: Batch, tensor_arguments: dict[str, float | Tensor]) -> None:
        for destination, source in zip(self.batch, batch, strict=True):
            destination.copy_(source)
        for name, value in tensor_arguments.items():
            if isinstance(value, Tensor):
                self.inputs[name].copy_(value)
            else:
                self.inputs[name].fill_(value)

    def run_step(self) -> dict[str, Any]:
        outputs = self.step(self.batch, **self.inputs, **self.static_arguments)
        return {name: value.detach() if isinstance(value, Tensor) else value for name, value in outputs.items()}

    def run_warmup_step(self, stream: torch.cuda.Stream) -> dict[str, Any]:
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            outputs = self.run_step()
        torch.cuda.current_stream().wait_stream(stream)
        return outputs
