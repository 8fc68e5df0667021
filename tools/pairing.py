"""Finished runs as the rows of a comparison: named, grouped over seeds, and paired with a baseline and a parent."""

from pathlib import Path
from typing import Any, NamedTuple

from common import Result, UsageError
from plumbing.config import RUNTIME_SETTINGS, format_flag
from plumbing.files import read_text
from plumbing.training.output_directory import LABELED_LIST, VALIDATION_LIST, read_config

from . import launch
from .variant import SCRIPTS

TITLES = dict(zip(SCRIPTS, ["Pi model", "Temporal Ensembling", "Mean Teacher", "Dual Teacher"], strict=True))
Results = dict[int, Result]  # by seed


class Row(NamedTuple):
    """One script with one set of hyperparameters."""

    name: str
    runs: Results
    baselines: Results

    def compute_gains(self, references: Results | None = None) -> list[float]:
        """For each common seed, the increase in mIoU or the decrease in error. `references` defaults to `baselines`."""
        references = self.baselines if references is None else references
        pairs = [(run, references[seed]) for seed, run in sorted(self.runs.items()) if seed in references]
        return [a["score"] - b["score"] if a["metric"] == "miou" else b["score"] - a["score"] for a, b in pairs]


def get_first_run(results: Results) -> Result:
    return next(iter(results.values()))


def read_run(directory: Path) -> Result:
    """result.json, with the run's directory, seed, hyperparameters and split."""
    config = read_config(directory)
    excluded = (*RUNTIME_SETTINGS, "seed", "supervised", "eval_every", "black", "white")
    settings = {(name, str(value)) for name, value in config.items() if name not in excluded and value is not None}
    lists = [read_text(directory / name) for name in (LABELED_LIST, VALIDATION_LIST) if (directory / name).exists()]
    run = {"script": directory.name, "directory": directory, "seed": config["seed"], "supervised": config["supervised"]}
    run |= {"settings": frozenset(settings), "split": (config["dataset"], config["seed"], lists)}
    return run | launch.read_result(directory)


def find_baseline(run: Result, baselines: list[Result]) -> Result | None:
    """One with the run's data set, seed and split: of its own script, else not of a fork, else the most similar."""

    def compute_rank(baseline: Result) -> tuple[bool, bool, int]:
        equal_count = len(baseline["settings"] & run["settings"])
        return baseline["script"] == run["script"], baseline["script"] in SCRIPTS, equal_count

    return max(
        (baseline for baseline in baselines if baseline["split"] == run["split"]), key=compute_rank, default=None
    )


def find_distinguishing_flags(run: Result, runs: list[Result]) -> list[str]:
    """The settings of `run` that differ among the runs of its script, as flags. Baselines are a separate group."""
    group = [other for other in runs if (other["script"], other["supervised"]) == (run["script"], run["supervised"])]
    flags = []
    for name, value in sorted(run["settings"] - frozenset.intersection(*(other["settings"] for other in group))):
        if value in ("True", "False"):
            flags.append(format_flag(name if value == "True" else f"no_{name}"))
        elif value:
            flags += [format_flag(name), value]
    return flags


def format_name(run: Result, runs: list[Result]) -> str:
    """The script's title and the flags of its entry. For a run without an entry, the flags come from its settings."""
    script: str = run["script"]
    title = TITLES.get(script, script)
    if run["supervised"]:
        baseline_scripts = {other["script"] for other in runs if other["supervised"]}
        title = f"Baseline of {title}" if len(baseline_scripts) > 1 else "Baseline"
    flags = run["flags"] if "flags" in run else find_distinguishing_flags(run, runs)
    return f"{title}, {' '.join(flags)}" if flags else title


def group_runs(runs: list[Result]) -> list[Row]:
    """Runs that differ only in the seed share a row. A baseline that is paired with no run gets a row too.

    Each run gets a "name". One that has the directory of a "baseline" is paired with that, else with `find_baseline`.
    """
    if len({str((run["metric"], run["classes"])) for run in runs}) > 1:
        raise UsageError("these runs have different tasks or classes, so one table cannot hold them.")
    for run in runs:
        run["name"] = format_name(run, runs)

    baselines = {run["directory"]: run for run in runs if run["supervised"]}
    rows: dict[tuple[str, frozenset[Any]], Row] = {}
    for run in sorted(runs, key=lambda run: run["supervised"]):
        if any(run in row.baselines.values() for row in rows.values()):
            continue
        row = rows.setdefault((run["name"], run["settings"]), Row(run["name"], {}, {}))
        if run["seed"] in row.runs:
            raise UsageError(f"{run['directory']} repeats another run's settings and seed. Leave one out.")
        row.runs[run["seed"]] = run

        baseline = baselines.get(run.get("baseline")) or find_baseline(run, list(baselines.values()))
        if baseline and not run["supervised"]:
            row.baselines[run["seed"]] = baseline
    return list(rows.values())


def find_parent(row: Row, rows: list[Row]) -> Row:
    """The first entry's row with the --sweep value of `row`. If there is no such other row, the first row."""
    run = get_first_run(row.runs)
    for other in rows:
        candidate = get_first_run(other.runs)
        if other is not row and candidate.get("entry_index") == 0 and candidate.get("sweep") == run.get("sweep"):
            return other
    return rows[0]
