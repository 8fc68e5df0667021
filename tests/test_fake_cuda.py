"""Each script's step on fake CUDA tensors, which have a device and a shape but no values, and so need no GPU.

backward() needs a real driver, so this covers everything before and after it. test_fast_path.py covers the rest.
"""

import contextlib
from unittest import mock

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import common
import pi_model
from plumbing.training.cuda_graph import GraphedStep

from .helpers import import_fork, load_data, parametrize_scripts, parametrize_tasks

pytestmark = pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a CUDA build of PyTorch")

AUGMENTATION_FLAGS = "--warp 1 --noise 0.1 --jitter --cutout 0.1 --cutmix 0.5 --rotate 10 --dice-weight 1"


class CudaOnlyMode(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        tensors = [leaf for leaf in tree_leaves((args, kwargs, result)) if isinstance(leaf, torch.Tensor)]
        assert func.namespace != "aten" or all(tensor.is_cuda for tensor in tensors), f"{func} uses a CPU tensor"
        return result


def apply_to_tensors(module, function, recurse=True):
    """Replaces Module._apply, which cannot swap fake parameters."""
    for submodule in module.modules():
        for name, parameter in submodule.named_parameters(recurse=False):
            setattr(submodule, name, torch.nn.Parameter(function(parameter.detach()), parameter.requires_grad))
        for name, buffer in submodule.named_buffers(recurse=False):
            setattr(submodule, name, function(buffer))
    return module


def trace_steps(script, dataset, *flags):
    """Run one step in each of four epochs, and return the steps' outputs."""
    data = load_data(dataset, "--eager --epochs 4", *flags, script=script)
    batch = next(data.iterate_batches(0))
    run_step = GraphedStep.run_step
    outputs = []

    def run_checked_step(step):
        with CudaOnlyMode():
            outputs.append(run_step(step))
        return outputs[-1]

    with contextlib.ExitStack() as stack:
        for context in (
            mock.patch.object(torch.nn.Module, "_apply", apply_to_tensors),
            mock.patch.object(common, "load_data", return_value=data),
            mock.patch.object(common, "step_optimizer"),
            mock.patch.object(GraphedStep, "run_step", run_checked_step),
            mock.patch.multiple(common.Run, **dict.fromkeys(["log_step", "end_epoch", "finish"], mock.DEFAULT)),
            mock.patch.object(torch.cuda, "get_rng_state"),
            mock.patch.object(torch.cuda, "_lazy_init"),
            FakeTensorMode(allow_non_fake_inputs=True),
            torch.no_grad(),
        ):
            stack.enter_context(context)
        data.config.device = "cuda:0"
        data.device = torch.device("cuda:0")
        data.normalize = common.Normalize(data.config).to(data.device)
        tensors = (torch.empty(tensor.shape, dtype=tensor.dtype, device=data.device) for tensor in batch)
        cuda_batch = common.Batch(*tensors)
        data.iterate_batches = lambda epoch: [cuda_batch]
        script.train(data.config)
    return outputs


@parametrize_scripts
@parametrize_tasks
def test_a_step_stays_on_the_device(script, dataset):
    outputs = trace_steps(script, dataset, AUGMENTATION_FLAGS)
    assert len(outputs) == 4 and outputs[-1]["consistency"].is_cuda


def test_a_supervised_unet_step_stays_on_the_device():
    outputs = trace_steps(pi_model, "shapes-seg", AUGMENTATION_FLAGS, "--supervised --backbone unet")
    assert len(outputs) == 4 and outputs[-1]["supervised"].is_cuda


@pytest.mark.parametrize("loss", ["supervised.cpu()", "supervised * torch.rand(())", "supervised * supervised.item()"])
def test_a_transfer_is_detected(loss):
    fork = import_fork(pi_model, {"loss = supervised": f"loss = {loss}"})
    with pytest.raises(Exception, match="uses a CPU tensor|_local_scalar_dense"):
        trace_steps(fork, "shapes-cls")
