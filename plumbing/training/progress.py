"""The progress bar and the epoch's mean losses."""

import math
import time

from torch import Tensor
from tqdm import tqdm

from ..errors import UsageError


def check_finite(value: float, step: int) -> None:
    if not math.isfinite(value):
        raise UsageError(f"training became NaN by step {step}; the last good checkpoint is kept. Try a lower --lr.")


class Progress:
    def __init__(self, step: int, total_steps: int) -> None:
        self.bar = tqdm(total=total_steps, initial=step, unit="step", mininterval=1, leave=False)
        self.start_epoch()

    def start_epoch(self) -> None:
        self.sums: dict[str, Tensor | float] = {}
        self.counts: dict[str, int] = {}
        self.epoch_start_time = time.perf_counter()

    def add_step(self, values: dict[str, Tensor | float], step: int) -> None:
        """The values are summed on the device, and read only when the bar is redrawn."""
        for name, value in values.items():
            self.sums[name] = self.sums.get(name, 0.0) + (value.detach() if isinstance(value, Tensor) else value)
            self.counts[name] = self.counts.get(name, 0) + 1
        if self.bar.update():
            means = self.compute_means(step)
            self.bar.set_postfix_str(" ".join(f"{name} {value:.3g}" for name, value in means.items()))

    def compute_means(self, step: int) -> dict[str, float]:
        means = {name: float(total / self.counts[name]) for name, total in self.sums.items()}
        for mean in means.values():
            check_finite(mean, step)
        return means
