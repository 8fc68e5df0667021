"""Time one epoch of a script, for tools.benchmark. The arguments are a JSON file for the timings, then the command."""

import json
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from torch.utils.flop_counter import FlopCounterMode

import common
from plumbing.training.cuda_graph import WARMUP_STEPS

from . import variant

UNTIMED_STEPS = WARMUP_STEPS + 2  # at the start of an epoch; they may compile, autotune or capture a CUDA graph
timings: dict[str, float] = {}


def get_synchronized_time() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.time()


def get_peak_gib() -> float:
    """The GPU memory that PyTorch reserved, or else the process's resident memory."""
    if torch.cuda.is_initialized():
        return torch.cuda.max_memory_reserved() / 2**30
    if sys.platform == "win32":
        return float("nan")
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)


class TimedData(common.Data):
    def iterate_batches(self, epoch: int) -> Iterator[common.Batch]:
        for index, batch in enumerate(super().iterate_batches(epoch)):
            if index == UNTIMED_STEPS:
                start_time = get_synchronized_time()
            if index == 0 and self.config.compile != "on":
                with FlopCounterMode(display=False) as counter:
                    yield batch
                timings["flops"] = counter.get_total_flops()
            else:
                yield batch
            if index == 0:
                timings["first_step"] = get_synchronized_time() - float(os.environ["LAUNCH_TIME"])
        timings["step"] = (get_synchronized_time() - start_time) / (self.config.steps_per_epoch - UNTIMED_STEPS)


def main() -> None:
    script, config = variant.parse_command(sys.argv[2:])
    vars(common).update(Data=TimedData)  # this process exists only to time one run
    script.train(config)
    Path(sys.argv[1]).write_text(json.dumps(timings | {"memory": get_peak_gib()}))


if __name__ == "__main__":
    with common.handle_usage_errors():
        main()
