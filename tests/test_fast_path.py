"""What a CUDA graph and torch.compile require of a step, checked on the CPU, and on a GPU if there is one."""

import contextlib
import functools
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import common
import dual_teacher
import mean_teacher
import pi_model
from plumbing.training import performance
from plumbing.training.checkpoints import load_checkpoint
from plumbing.training.cuda_graph import GraphedStep
from plumbing.training.precision import select_precision

from .helpers import (
    assert_same_checkpoint,
    flatten_parameters,
    interrupt_training,
    load_data,
    parametrize_scripts,
    parametrize_tasks,
    raises_usage_error,
    record_calls,
    resume_run,
    train_script,
)

SEGMENTATION_FLAGS = "--cutmix 0.5 --rotate 10 --dice-weight 1"


class NoSynchronizationMode(TorchDispatchMode):
    """Fails on what synchronizes a GPU with its host: reading a value, a data-dependent shape, or an upload."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        if name in ("index", "index_put", "index_put_"):
            assert all(index is None or index.dtype != torch.bool for index in args[1]), "boolean indexing"
        elif name == "lift_fresh":
            assert args[0].dim() == 0, "a tensor created from Python values"
        else:
            assert not {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & set(func.tags), name
        return func(*args, **(kwargs or {}))


class FakeGraph(TorchDispatchMode):
    """Emulates a CUDA graph: it replays the captured operations on the captured memory, without the step's Python."""

    def __init__(self):
        super().__init__()
        self.operations = []
        self.replay_count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func.namespace == "aten":
            detached = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs or {}, result))
            self.operations.append((func, *detached))
        return result

    @torch.no_grad()
    def replay(self):
        self.replay_count += 1
        if self.replay_count == 1:  # unlike a real capture, this one has already executed the operations
            return
        for func, args, kwargs, outputs in self.operations:
            for captured, new in zip(tree_leaves(outputs), tree_leaves(func(*args, **kwargs)), strict=True):
                if isinstance(captured, torch.Tensor) and captured.data_ptr() != new.data_ptr():
                    captured.copy_(new)


def get_replay_flags(script):
    """A run in which the schedules change and the teachers switch, and at least half of the 28 steps are replayed."""
    flags = f"--epochs 4 --steps-per-epoch 7 --threshold 0.3 --ramp-up 0.5 {SEGMENTATION_FLAGS}"
    if script is dual_teacher:
        return flags
    return f"{flags} --ramp-down 0.2"  # each step of the ramp-down changes Adam's betas, which needs a new capture


def override_capture(capture):
    return mock.patch.object(common.Run, "graphed", lambda run, step: GraphedStep(step, run.optimizer, capture))


def get_log_column(run, name):
    return [row[name] for row in run.history.rows]


@parametrize_scripts
@parametrize_tasks
def test_a_step_never_synchronizes_with_the_device(script, dataset):
    call_step = GraphedStep.__call__
    steps = []

    def call_checked_step(step, *args, **kwargs):
        steps.append(step)
        is_first = len(steps) == 1  # it initializes the optimizer's state
        with contextlib.nullcontext() if is_first else NoSynchronizationMode():
            return call_step(step, *args, **kwargs)

    with mock.patch.object(GraphedStep, "__call__", call_checked_step):
        train_script(script, dataset, SEGMENTATION_FLAGS)
    assert len(steps) == 6


@pytest.mark.parametrize("function", [lambda x: x.sum().item(), lambda x: x[x > 0], lambda x: torch.tensor([1, 2])])
def test_a_synchronization_is_detected(function):
    with pytest.raises(AssertionError), NoSynchronizationMode():
        function(torch.ones(2))


@parametrize_scripts
@parametrize_tasks
def test_replaying_a_captured_step_equals_running_it(script, dataset):
    flags = f"{get_replay_flags(script)}"
    with (
        mock.patch.multiple(torch.cuda, Stream=mock.Mock, current_stream=mock.Mock, stream=contextlib.nullcontext),
        mock.patch.multiple(torch.cuda, CUDAGraph=FakeGraph, graph=lambda graph, **_: graph),
        override_capture(True),
        record_calls(FakeGraph, "replay") as replays,
    ):
        graphed = train_script(script, dataset, flags)
    eager = train_script(script, dataset, flags, "--eager")
    assert len(replays) >= 14
    assert get_log_column(graphed, "consistency") == get_log_column(eager, "consistency")
    assert torch.equal(flatten_parameters(graphed.state["student"]), flatten_parameters(eager.state["student"]))


@parametrize_scripts
@parametrize_tasks
def test_the_losses_compile_without_graph_breaks_or_recompilation(script, dataset):
    graphs = []

    def record_graph(graph, inputs):
        graphs.append(graph)
        return graph

    flags = f"{get_replay_flags(script)}"
    torch.compiler.reset()
    with (
        mock.patch.object(performance, "should_compile", return_value=True),
        mock.patch.object(torch, "compile", functools.partial(torch.compile, backend=record_graph)),
    ):
        compiled = train_script(script, dataset, flags, "--compile on")
    assert len(graphs) == (2 if script is dual_teacher else 1)
    eager = train_script(script, dataset, flags)
    assert compiled.compiler.enabled
    assert torch.equal(flatten_parameters(compiled.state["student"]), flatten_parameters(eager.state["student"]))


def test_a_step_that_fails_to_compile_runs_uncompiled_and_says_so_once(capsys):
    def fail_to_compile(graph, inputs):
        raise RuntimeError("no such kernel")

    with (
        mock.patch.object(performance, "should_compile", return_value=True),
        mock.patch.object(torch, "compile", functools.partial(torch.compile, backend=fail_to_compile)),
    ):
        train_script(dual_teacher, "shapes-cls", "--compile on --out fallback")
    assert capsys.readouterr().out.count("running without it") == 1
    train_script(dual_teacher, "shapes-cls", "--out plain")
    assert_same_checkpoint("fallback", "plain")


def test_a_machine_that_cannot_compile_trains_and_says_so_once(capsys):
    with mock.patch.object(torch, "compile", side_effect=RuntimeError("no compiler")):
        run = train_script(dual_teacher, "shapes-cls", "--compile on")
    assert not run.compiler.enabled and run.step == 6
    assert capsys.readouterr().out.count("does not work on this machine") == 1


@pytest.mark.parametrize(("capability", "precision"), [((7, 5), "fp16"), ((8, 0), "bf16")])
def test_old_gpus_get_fp16(capability, precision):
    with (
        mock.patch.object(torch, "zeros", return_value=mock.Mock(device=torch.device("cuda:0"))),
        mock.patch.multiple(torch.cuda, set_device=mock.Mock(), get_device_capability=lambda: capability),
    ):
        assert select_precision("cuda", "auto") == precision


def test_a_cpu_gets_bf16_only_if_it_has_the_instructions_also_on_resume():
    flags = "--precision auto --steps-per-epoch 1 --crop 16 --out run"
    with mock.patch.object(torch.cpu, "_is_avx512_bf16_supported", return_value=True):
        interrupt_training(mean_teacher, "shapes-cls", flags, step=1)
    assert load_checkpoint(Path("run"))["config"]["precision"] == "bf16"
    with mock.patch.object(torch.cpu, "_is_avx512_bf16_supported", return_value=False):
        assert select_precision("cpu", "auto") == "fp32"
        resume_run(mean_teacher, "run")
    assert load_checkpoint(Path("run"))["config"]["precision"] == "fp32"


def test_many_compiled_runs_in_one_process_do_not_reach_the_recompilation_limit():
    flags = "--compile on --epochs 1 --supervised"
    with (
        torch._dynamo.config.patch(recompile_limit=1),
        mock.patch.object(torch, "compile", functools.partial(torch.compile, backend="eager")),
    ):
        runs = [train_script(pi_model, "shapes-cls", flags, "--crop", crop) for crop in (16, 24)]
    assert all(run.compiler.enabled for run in runs)


def test_an_int_that_changes_at_every_step_is_rejected_but_a_tensor_is_not():
    batch = load_data("shapes-cls").store.get_first(2)
    step = GraphedStep(lambda batch, count: {"count": count + 0}, mock.Mock(param_groups=[]), capture=False)
    assert [step(batch, count=index // 3)["count"] for index in range(12)] == [0, 0, 0, 1, 1, 1, 2, 2, 2, 3, 3, 3]
    with raises_usage_error(r"Pass float\(count\)"):
        for index in range(9):
            step(batch, count=index)
    assert [step(batch, count=torch.tensor(index))["count"] for index in range(9)] == [*range(9)]
    assert step.call_count == 9


def test_the_gpu_and_cpu_branches_of_update_ema_agree():
    class NonCpuTensor(torch.Tensor):
        is_cpu = False

    for decay in (torch.tensor(0.75), torch.tensor(0.75).as_subclass(NonCpuTensor)):
        averages = [torch.zeros(2), torch.ones(1)]
        common.update_ema(averages, [torch.tensor([4.0, 8.0]), torch.tensor([-3.0])], decay)
        assert torch.cat(averages).tolist() == [1, 2, 0]


def test_fp16_recovers_from_an_overflow_in_the_first_step():
    with mock.patch.object(torch.amp, "GradScaler", functools.partial(torch.amp.GradScaler, init_scale=2.0**22)):
        run = train_script(dual_teacher, "shapes-cls", "--precision fp16 --optimizer sgd --steps-per-epoch 6")
    assert run.scaler.get_scale() < 2**22
    assert flatten_parameters(run.state["teachers"]).dtype == torch.float32
    assert flatten_parameters(run.state["student"]).isfinite().all()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.filterwarnings("ignore:TensorFloat32 tensor cores")  # Inductor's advice for --precision fp32
@pytest.mark.filterwarnings(r"ignore::DeprecationWarning:torch\.")  # Inductor imports deprecated parts of PyTorch
@pytest.mark.parametrize("script", [dual_teacher, mean_teacher], ids=lambda script: script.__name__)
@pytest.mark.parametrize("compile_mode", ["off", "on"])
def test_on_a_gpu_the_graphed_step_gives_the_losses_of_the_ungraphed_one(script, compile_mode):
    flags = f"{get_replay_flags(script)} --device cuda --precision fp32 --lr 0.0005 --compile {compile_mode}"
    with record_calls(torch.cuda.CUDAGraph, "replay") as replays:
        graphed = train_script(script, "shapes-seg", flags)
    with override_capture(False):
        ungraphed = train_script(script, "shapes-seg", flags)

    assert graphed.graphing and len(replays) >= 14
    assert graphed.compiler.enabled == (compile_mode == "on")
    for name in ("supervised", "consistency"):
        assert get_log_column(graphed, name) == pytest.approx(get_log_column(ungraphed, name), rel=0.03, abs=1e-4)
