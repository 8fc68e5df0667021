"""The tables and the figure of tools.compare."""

import statistics
from pathlib import Path
from typing import Any

import numpy as np

from common import UsageError

from . import plot
from .intervals import format_interval, format_mean_std
from .pairing import Results, Row, find_parent, get_first_run
from .tables import format_markdown, write_tables

MARKERS = "o^sXvDP"


def get_scores(results: Results) -> list[float]:
    return [result["score"] for result in results.values()]


def format_comparison(row: Row, references: Results, digits: int) -> list[str]:
    gains = row.compute_gains(references)
    return [
        row.name,
        format_mean_std(get_scores(row.runs), digits),
        get_first_run(references)["name"] if references else "",
        format_mean_std(get_scores(references), digits),
        f"{statistics.mean(gains):+.{digits}f}" if gains else "",
        format_interval(gains, digits) if references else "",
        ", ".join(f"{gain:+.{digits}f}" for gain in gains),
    ]


def build_gain_table(rows: list[Row], metric: str) -> list[list[str]]:
    """Each row against its baseline, then each row after the first against its parent."""
    header = ["method", plot.SCORES[metric], "compared with", "its score", "gain", "95% interval", "gain, seed by seed"]
    pairs = [(row, row.baselines) for row in rows]
    pairs += [(row, find_parent(row, rows).runs) for row in rows[1:]]
    digits = 2 if metric == "error" else 1
    return [header, *(format_comparison(row, references, digits) for row, references in pairs)]


def format_class_mean(results: Results, index: int) -> str:
    scores = [result["per_class"][index] for result in results.values() if result["per_class"][index] is not None]
    return f"{statistics.mean(scores):.1f}" if scores else "n/a"


def collect_series(rows: list[Row]) -> list[Results]:
    """The runs of each row, then each distinct baseline."""
    baselines: dict[str, Results] = {}
    for row in rows:
        for seed, baseline in row.baselines.items():
            baselines.setdefault(baseline["name"], {})[seed] = baseline
    return [*(row.runs for row in rows), *baselines.values()]


def build_class_table(series: list[Results], class_names: list[str]) -> list[list[str]]:
    table = [["class", *(get_first_run(results)["name"] for results in series)]]
    for index, name in enumerate(class_names):
        table.append([name, *(format_class_mean(results, index) for results in series)])
    return table


def read_curves(results: Results) -> tuple[list[float], np.ndarray]:
    """The steps at which every seed was evaluated, and the reported network's scores there, [seeds, steps]."""
    curves = []
    for run in results.values():
        path = run["directory"] / "log.csv"
        column = f"{run['network']}_{run['metric']}"
        columns = plot.read_columns(path)
        if column not in columns:
            raise UsageError(f"{path} has no column {column!r}, so its curve cannot be drawn.")
        curves.append(dict(zip(*columns[column], strict=True)))
    steps = sorted(set(curves[0]).intersection(*curves))
    return steps, np.array([[curve[step] for step in steps] for curve in curves])


def draw_series(series: list[Results], metric: str) -> Any:
    """The mean curves with a band of one standard deviation, and beside them the final score of each seed."""
    figure, (curve_axis, final_axis) = plot.create_figure(1, 2, 3.5, 3.4)
    curve_axis.get_gridspec().set_width_ratios([5, 2])
    for index, results in enumerate(series):
        is_baseline = get_first_run(results)["supervised"]
        style = dict(color="black" if is_baseline else f"C{index}", marker=MARKERS[index % len(MARKERS)], markersize=4)
        steps, scores = read_curves(results)
        mean = scores.mean(0)
        curve_axis.plot(steps, mean, linestyle="--" if is_baseline else "-", **style)
        if len(results) > 1:
            std = scores.std(0, ddof=1)
            curve_axis.fill_between(steps, mean - std, mean + std, color=style["color"], alpha=0.12, linewidth=0)
        final_axis.plot([index] * len(results), get_scores(results), linestyle="", alpha=0.7, **style)
        final_axis.hlines(statistics.mean(get_scores(results)), index - 0.35, index + 0.35, color=style["color"])

    has_band = any(len(results) > 1 for results in series)
    curve_axis.set_title("mean ± standard deviation over seeds" if has_band else "one seed", fontsize="medium")
    curve_axis.set(xlabel="step", ylabel=plot.SCORES[metric])
    final_axis.set_title("last step, by seed", fontsize="medium")
    final_axis.set(xlabel="method", ylabel=plot.SCORES[metric], xticks=[], xlim=(-0.7, len(series) - 0.3))
    for axis in figure.axes:
        axis.grid(alpha=0.3)
    plot.add_legend(figure, curve_axis.lines, [get_first_run(results)["name"] for results in series])
    return figure


def write_report(rows: list[Row], directory: Path) -> None:
    run = get_first_run(rows[0].runs)
    series = collect_series(rows)
    tables = {
        "compare-classes": build_class_table(series, run["classes"]),
        "compare": build_gain_table(rows, run["metric"]),
    }
    for name, table in tables.items():
        print(format_markdown(table))
        write_tables(table, directory / name)
        print(f"Wrote {directory / name}.md, .csv and .tex\n")
    print("A positive gain is an improvement. If its interval contains 0, these seeds do not establish a difference.")

    figure = draw_series(series, run["metric"])
    for name in ("compare.png", "compare.pdf"):
        plot.save_figure(figure, directory / name, dpi=250)
