"""Means over seeds, with their standard deviation or confidence interval."""

import math
import statistics
from collections.abc import Sequence

import numpy as np


def compute_t_critical_value(degrees_of_freedom: int) -> float:
    """The 97.5% quantile of Student's t. With t = √ν tan θ, the density of θ is proportional to cos(θ)^(ν − 1)."""
    edges = np.linspace(0, math.pi / 2, 10_001)
    cumulative = np.cumsum(np.cos((edges[:-1] + edges[1:]) / 2) ** (degrees_of_freedom - 1))
    angle = np.interp(0.95 * cumulative[-1], cumulative, edges[1:])
    return math.sqrt(degrees_of_freedom) * math.tan(angle)


def format_interval(values: Sequence[float], digits: int) -> str:
    """The 95% confidence interval of the mean. `values` has one value per seed."""
    if len(values) < 2:
        return "none: one seed" if values else "none: no common seed"
    mean = statistics.mean(values)
    margin = compute_t_critical_value(len(values) - 1) * statistics.stdev(values) / math.sqrt(len(values))
    return f"({mean - margin:+.{digits}f}, {mean + margin:+.{digits}f})"


def format_mean_std(values: Sequence[float], digits: int) -> str:
    if len(values) < 2:
        return f"{values[0]:.{digits}f}" if values else ""
    return f"{statistics.mean(values):.{digits}f} ± {statistics.stdev(values):.{digits}f}"
