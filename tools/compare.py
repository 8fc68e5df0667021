"""Is a fork better than its parent, and than the baseline? Train them on the same splits, and pair the seeds.

    python -m tools.compare mean_teacher.py mine.py "mine.py --alpha 0.9" --seeds 5 --dataset mnist
    python -m tools.compare mean_teacher.py mine.py --sweep labeled=50,100 --dataset mnist

The entries come before any flag, and the first is the parent. An entry is a script, a quoted script with flags of its
own, or the directory of a finished run. Flags that are not listed here go to every run, including the baseline.
The flags of an entry or of --sweep reach the baseline only if they select the data or the network.
"""

import argparse
import itertools
import os
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import common
from common import Result, UsageError
from plumbing.config import format_flag

from . import launch, plot
from .comparison_report import write_report
from .pairing import Row, group_runs, read_run
from .shared_baseline import build_baseline_command, get_baseline_key, select_inherited_flags


class Entry(NamedTuple):
    """A script to train with every seed."""

    entry_index: int  # on the command line
    script: str
    flags: list[str]  # including the flag of --sweep
    sweep: str = ""  # its value of --sweep


def parse_entry(index: int, text: str) -> Entry:
    """The script's path ends at the first flag, so it may contain spaces."""
    script = text if os.path.isfile(text) else text.partition(" --")[0]
    if os.path.isdir(script):
        raise UsageError(f"flags cannot change the finished run {script}. Name a script to train.")
    try:
        return Entry(index, script.strip(), shlex.split(text.removeprefix(script)))
    except ValueError as error:
        raise UsageError(f"cannot parse the entry {text} ({error}). Check its quotes.") from None


def expand_sweep(entries: list[Entry], sweeps: list[str], flags: list[str]) -> list[Entry]:
    """One entry per value. An entry whose script lacks the flag, such as a fork's parent, is kept as it is."""
    name, _, text = sweeps[0].partition("=")
    name = name.removeprefix("--").replace("-", "_")
    values = [value.strip() for value in text.split(",")]
    if len(sweeps) > 1 or not all(values):
        raise UsageError("give --sweep once, with one flag and its values, as in: --sweep lr=0.001,0.01")

    expanded = []
    for entry in entries:
        if hasattr(launch.parse_config([entry.script, *flags, *entry.flags]), name):
            for value in values:
                expanded.append(entry._replace(flags=[*entry.flags, format_flag(name), value], sweep=value))
        else:
            expanded.append(entry)
    if expanded == entries:
        raise UsageError(f"--sweep needs a script that has the flag {format_flag(name)}.")
    return expanded


def train_entries(entries: list[Entry], flags: list[str], seeds: range, args: argparse.Namespace) -> list[Result]:
    """The runs of the entries and of their baselines, of which each distinct one is trained once."""
    jobs: dict[Path, launch.Command] = {}
    annotations: dict[Path, Result] = {}  # what group_runs needs beyond the files of a run
    baselines: dict[str, Path] = {}

    def add_job(command: launch.Command, annotation: Result) -> Path:
        directory = args.out / "runs" / launch.get_run_name(command)
        if directory in jobs:
            raise UsageError(f"two entries or --sweep values are the same run ({' '.join(command)}). Leave one out.")
        jobs[directory] = command
        annotations[directory] = annotation | {"script": Path(command[0]).name.removesuffix(".py")}
        return directory

    for seed, entry in itertools.product(seeds, entries):
        command = [entry.script, *flags, "--seed", str(seed)]
        baseline = build_baseline_command(command, entry.flags)
        key = get_baseline_key(baseline)
        if key not in baselines:
            baselines[key] = add_job(baseline, {"flags": select_inherited_flags(entry.flags)})
        add_job([*command, *entry.flags], entry._asdict() | {"baseline": baselines[key]})

    if len({launch.parse_config(command).dataset for command in jobs.values()}) > 1:
        raise UsageError("these entries have different data sets. Give one --dataset for all of them.")
    launch.run_jobs(jobs, args.jobs)
    return [read_run(directory) | annotation for directory, annotation in annotations.items()]


def main(argv: Sequence[str] | None = None) -> list[Row]:
    parser = argparse.ArgumentParser(
        usage="%(prog)s ENTRY [ENTRY ...] [flags]",
        description=__doc__,
        formatter_class=argparse.RawTextHelpFormatter,
        allow_abbrev=False,
    )
    launch.add_flags(parser)
    parser.add_argument("--sweep", action="append", metavar="FLAG=V1,V2,...", help="train the scripts with each value")
    parser.add_argument("--out", type=Path, default=Path("studies/compare"), help="default: %(default)s")
    arguments = list(sys.argv[1:] if argv is None else argv)
    names = list(itertools.takewhile(lambda argument: not argument.startswith("-"), arguments))
    args, flags = parser.parse_known_args(arguments[len(names) :])
    if not names:
        raise UsageError("name the scripts or the runs first, as in: python -m tools.compare mean_teacher.py")

    entries = [parse_entry(index, name) for index, name in enumerate(names) if not os.path.isdir(name)]
    if flags and not entries:
        raise UsageError(f"{flags[0]} cannot change runs that are finished. Name a script to train.")
    if args.sweep:
        entries = expand_sweep(entries, args.sweep, flags)
    all_flags = flags + [argument for entry in entries for argument in entry.flags]
    if "--supervised" in all_flags:
        raise UsageError("the baseline is always trained, so drop --supervised.")
    seeds = launch.get_seeds(args, all_flags)

    # Fail before training if matplotlib is missing or a run is unfinished.
    plot.create_figure(1, 1)
    runs = [read_run(Path(name)) | {"entry_index": index} for index, name in enumerate(names) if os.path.isdir(name)]
    runs += train_entries(entries, flags, seeds, args)
    rows = group_runs(sorted(runs, key=lambda run: run.get("entry_index", len(names))))
    write_report(rows, args.out)
    return rows


if __name__ == "__main__":
    with common.handle_usage_errors():
        main()
