"""The bookkeeping of a script's training loop: counting steps, and when to log, evaluate and save."""

import time
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch
from torch import Tensor, nn
from tqdm import tqdm

from ..data.lists import write_example_list
from . import output_directory, performance
from .checkpoints import Checkpointer, CheckpointWriter
from .cuda_graph import GraphedStep, StepFunction, make_capturable
from .evaluation import evaluate_networks
from .progress import Progress, check_finite
from .report import Result, print_setup, report_result
from .state import History, TrainingData
from .visualization import StepViews, draw_step


class Run:
    """`state` names the modules and tensors to checkpoint. `report` names the network whose score is the result."""

    def __init__(
        self, data: TrainingData, optimizer: torch.optim.Optimizer, report: str = "student", **state: Any
    ) -> None:
        config = data.config
        self.data = data
        self.config = config
        self.optimizer = optimizer
        self.scaler = torch.amp.GradScaler(data.device.type, enabled=config.precision == "fp16")
        self.reported = report
        self.state = {**state, "optimizer": optimizer, "normalize": data.normalize}
        self.checkpointer = Checkpointer(data, self.state, self.scaler, report)
        self.history = History()
        self.views: StepViews | None = None
        self.result: Result = {}  # set after the last epoch

        self.directory, self.lock = output_directory.lock_output_directory(config)
        try:
            self.open_directory()
        except BaseException:
            self.lock.release()
            raise
        self.writer = CheckpointWriter(self.directory / "checkpoint.pt")
        self.step = int(self.history.rows[-1]["step"]) if self.history.rows else 0
        self.total_steps = config.epochs * config.steps_per_epoch

        torch.backends.cudnn.benchmark = True
        performance.retain_freed_memory()
        self.compiler = performance.Compiler(performance.should_compile(config, self.total_steps - self.step))
        self.graphing = make_capturable(optimizer, data.device) and not config.eager
        print_setup(data, self.checkpointer.custom_network, self.directory, self.compiler.enabled, self.graphing)

    def open_directory(self) -> None:
        output_directory.check_output_directory(self.config)  # again, now under the lock
        if (self.directory / "checkpoint.pt").exists():
            self.history = self.checkpointer.restore_state(self.directory)
            output_directory.write_log(self.directory, self.history.rows)
        output_directory.write_config(self.directory, self.config)
        write_example_list(self.directory / output_directory.VALIDATION_LIST, self.data.val)
        write_example_list(self.directory / output_directory.LABELED_LIST, self.data.labeled)

    def compiled[Function: Callable[..., Any]](self, function: Function) -> Function:
        """torch.compile, if the run uses it. The function may not branch on or print a tensor's values."""
        return cast(Function, self.compiler.compile_function(function))

    def graphed(self, step: StepFunction) -> GraphedStep:
        """Call the result as step(batch, name=value, ...). Floats arrive as tensors, and may differ in every call."""
        return GraphedStep(step, self.optimizer, self.graphing)

    def record_views(self, weak: Any, targets: Tensor, student_inputs: Tensor, mix: tuple[Tensor, ...] = ()) -> None:
        """Keep references for step.png. `mix` is each image's labels, the labels mixed into them, and the mask."""
        self.views = StepViews(weak.images, weak.valid, targets.detach(), student_inputs.detach(), mix)

    @property
    def progress(self) -> float:
        """The fraction of all steps that is done: 0 at the first step, just under 1 at the last."""
        return self.step / self.total_steps

    def iterate_epochs(self) -> Iterator[int]:
        """The remaining epochs. However the loop ends, the last finished one is saved."""
        self.meter = Progress(self.step, self.total_steps)
        try:
            for epoch in range(len(self.history.rows), self.config.epochs):
                self.meter.start_epoch()
                yield epoch
            self.meter.bar.close()
            self.finish()
        finally:
            self.meter.bar.close()
            try:
                self.writer.flush()
            finally:
                self.lock.release()

    def log_step(self, values: dict[str, Any]) -> None:
        """Count a step. Each value, a tensor or a number, becomes a column of log.csv."""
        self.step += 1
        self.meter.add_step(values, self.step)

    def end_epoch(self, **networks: nn.Module) -> None:
        """Snapshot the state, evaluate the networks if that is due, and log the epoch."""
        config = self.config
        means = self.meter.compute_means(self.step)
        seconds = time.perf_counter() - self.meter.epoch_start_time
        weights = [tensor for tensor in self.state["student"].state_dict().values() if tensor.is_floating_point()]
        check_finite(float(nn.utils.get_total_norm(weights)), self.step)

        rows = self.history.rows
        epoch = len(rows) + 1
        rows.append({"epoch": epoch, "step": self.step, "train_seconds": seconds, **means})
        self.writer.pending = self.checkpointer.snapshot_state(self.history)
        line = [f"epoch {epoch:3}", *(f"{name} {value:.4f}" for name, value in means.items())]

        is_evaluation_due = epoch % config.eval_every == 0 or epoch == config.epochs
        if is_evaluation_due:
            self.save_before_evaluation()
            self.evaluate(networks)
            line += [f"| {name} {config.metric} {rows[-1][f'{name}_{config.metric}']:.2f}" for name in networks]
        if self.views and (is_evaluation_due or epoch == 1):
            draw_step(self.views, self.data.classes, config.batch_size, self.directory / "step.png")

        self.writer.write_if_due()
        output_directory.write_log(self.directory, rows)
        tqdm.write("  ".join(line))

    def save_before_evaluation(self) -> None:
        """Large masks can get the process killed for memory, so save before the first and the last evaluation."""
        is_first_or_last = not self.history.per_class or len(self.history.rows) == self.config.epochs
        if self.config.segmentation and is_first_or_last:
            self.writer.flush()

    def evaluate(self, networks: dict[str, nn.Module]) -> None:
        evaluate_networks(networks, self.reported, self.data, self.history, self.directory)
        snapshot = self.writer.pending or self.checkpointer.snapshot_state(self.history)
        self.writer.pending = snapshot | {"log": list(self.history.rows), "per_class": self.history.per_class}

    def finish(self) -> None:
        if f"{self.reported}_{self.config.metric}" not in self.history.rows[-1]:  # stopped in its last evaluation
            self.evaluate({self.reported: self.state[self.reported]})
            output_directory.write_log(self.directory, self.history.rows)
        self.writer.flush()
        self.result = report_result(self.data, self.reported, self.history, self.directory)
