"""Draw every column of a run's log.csv, or of several runs' side by side."""

import argparse
import csv
import math
import os
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import common
from common import UsageError
from plumbing.files import read_text

SCORES = {"miou": "validation mIoU (%)", "error": "validation error (%)"}
LABELS = {  # any other column is drawn under its own name
    "supervised": "supervised loss",
    "unsupervised": "unsupervised loss",
    "consistency": "consistency loss",
    "confident": "fraction of pseudo-labels kept",
    "train_seconds": "seconds per epoch",
}
NETWORK_LABELS = {  # by the suffix of a column NETWORK_SUFFIX
    **SCORES,
    "confident": "confident validation predictions (%)",
    "confident_right": "accuracy of those (%)",
}
Curve = tuple[list[float], list[float]]  # steps and values


def create_figure(row_count: int, column_count: int, width: float = 4.2, height: float = 3.2) -> tuple[Any, list[Any]]:
    try:
        from matplotlib import rcParams
        from matplotlib.figure import Figure
    except ImportError:
        raise UsageError('figures need matplotlib. Run: pip install matplotlib (or pip install ".[plots]")') from None
    rcParams["text.parse_math"] = False  # a $ in a name does not start a formula
    rcParams["pdf.fonttype"] = 42  # TrueType; many publishers reject the default, Type 3
    figure = Figure((width * column_count, height * row_count), dpi=100, layout="constrained")
    return figure, list(figure.subplots(row_count, column_count, squeeze=False).flat)


def add_legend(figure: Any, handles: Sequence[Any], labels: Sequence[str]) -> None:
    """Below the panels, in as many columns as fit. The figure grows by the legend's height."""
    labels = [textwrap.fill(label, 70, break_on_hyphens=False) for label in labels]
    for column_count in range(min(len(labels), 6), 0, -1):
        legend = figure.legend(handles, labels, loc="outside lower center", ncols=column_count, frameon=False)
        width, height = legend.get_window_extent().size / figure.dpi + 0.2  # inches, with a margin
        if width <= figure.get_figwidth() or column_count == 1:
            break
        legend.remove()
    figure.set_size_inches(max(width, figure.get_figwidth()), figure.get_figheight() + height)


def save_figure(figure: Any, path: Path, dpi: int = 100) -> None:
    if path.suffix[1:].lower() not in figure.canvas.get_supported_filetypes():
        path = path.with_name(f"{path.name}.png")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=dpi)
    print(f"Wrote {path}")


def read_columns(path: Path) -> dict[str, Curve]:
    """Each column of a log, without its empty cells. A spreadsheet may have saved it with semicolons or tabs."""
    lines = [line for line in read_text(path).splitlines() if line.strip(",;\t ")]
    separator = max(",;\t", key=lines[0].count) if lines else ","
    columns: dict[str, Curve] = {}
    for row in csv.DictReader(lines, delimiter=separator):
        for name, cell in row.items():
            if not name or not cell or name in ("epoch", "step"):
                continue
            try:
                step, value = (float(text.replace(",", ".")) for text in (row["step"], cell))
            except (KeyError, ValueError, AttributeError):
                raise UsageError(f"{path} has {cell!r} in column {name!r}, or no step in that row.") from None
            steps, values = columns.setdefault(name, ([], []))
            steps.append(step)
            values.append(value)
    if not columns:
        raise UsageError(f"{path} has no rows. Give the directory of a run that has finished an epoch.")
    return columns


def get_panel(column: str) -> tuple[str, str]:
    """The label of the column's panel, and the name of its network."""
    for suffix, label in NETWORK_LABELS.items():
        if column.endswith(f"_{suffix}"):
            return label, column.removesuffix(f"_{suffix}")
    return LABELS.get(column, column), "student"


def draw_runs(runs: dict[str, Path], only_panel: str = "") -> Any:
    """A panel per quantity, a color per run, and a line style per network."""
    panels: dict[str, list[tuple[Curve, str]]] = {}
    line_styles = {"student": "-"}
    for index, directory in enumerate(runs.values()):
        for column, curve in read_columns(directory / "log.csv").items():
            label, network = get_panel(column)
            if label == only_panel or not only_panel:
                line_styles.setdefault(network, ["--", ":", "-."][(len(line_styles) - 1) % 3])
                panels.setdefault(label, []).append((curve, f"C{index % 10}.{line_styles[network]}"))

    figure, axes = create_figure(1, 1, 7, 4.2) if len(panels) == 1 else create_figure(math.ceil(len(panels) / 3), 3)
    for axis, (label, lines) in zip(axes, panels.items(), strict=False):
        for curve, style in lines:
            axis.plot(*curve, style)
        axis.set(xlabel="step", ylabel=label)
        axis.grid(alpha=0.3)
    for unused in axes[len(panels) :]:
        unused.remove()

    styles = [(name, f"C{index % 10}-") for index, name in enumerate(runs)]
    styles += [(network, f"k{line_style}") for network, line_style in line_styles.items()]
    handles = [axes[0].plot([], [], style)[0] for _, style in styles]
    add_legend(figure, handles, [name for name, _ in styles])
    return figure


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="a run's directory")
    parser.add_argument("--out", type=Path, help="the image file to write; by default curves.png in the first run")
    args = parser.parse_args(argv)
    if missing := [run for run in args.runs if not (run / "log.csv").exists()]:
        raise UsageError(f"{missing[0]} has no log.csv. Give the directory of a run that has finished an epoch.")

    common_parent = os.path.commonpath([run.resolve().parent for run in args.runs])
    runs = {str(run.resolve().relative_to(common_parent)): run for run in args.runs}
    save_figure(draw_runs(runs), args.out or args.runs[0] / "curves.png")


if __name__ == "__main__":
    with common.handle_usage_errors():
        main()
