"""Run a study over its settings and seeds, then write its table and figure. Other flags go to every run."""

import argparse
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import common
from common import UsageError
from plumbing.files import write_text

from . import launch, plot
from .intervals import format_mean_std
from .studies import Study, get_studies
from .tables import format_markdown

SMALL_FLAGS = {
    "classification": "--dataset mnist --epochs 4 --steps-per-epoch 150 --cutout-bars",
    "segmentation": "--dataset shapes-seg",
}
FULL_FLAGS = {"classification": "--dataset cifar10", "segmentation": "--dataset voc"}
BASELINE_COMMANDS = {"classification": "mean_teacher --supervised", "segmentation": "dual_teacher --supervised"}
BASELINE_KEY = ("supervised", "")
SCORE_LABELS = {"segmentation": plot.SCORES["miou"], "classification": plot.SCORES["error"], "": "error or mIoU"}
Key = tuple[str, str]  # series and setting
Directories = dict[Key, list[Path]]  # an output directory for each seed


def build_commands(study: Study, full: bool, extra_flags: Sequence[str], seed: int) -> dict[Key, launch.Command]:
    commands = dict(study.commands)
    if study.add_baseline:
        commands[BASELINE_KEY] = BASELINE_COMMANDS[study.task]
    shared = f"{(FULL_FLAGS if full else SMALL_FLAGS).get(study.task, '')} {study.default_flags} --seed {seed}"
    if not full and study.task:  # except for the curves, only the last score is read
        shared += " --eval-every 1" if study.figure == "curves" else " --eval-every 1000"
    return {key: [*command.split(), *shared.split(), *extra_flags] for key, command in commands.items()}


def validate_flags(name: str, study: Study, full: bool, extra_flags: Sequence[str]) -> None:
    """Reject extra flags that would make the table's labels wrong."""
    reserved = {word for command in study.commands.values() for word in command.split() if word.startswith("--")}
    reserved = reserved - {"--change"} | {"--supervised"}
    if not study.task:
        reserved |= {"--dataset", "--labeled"}
    if "--labeled" in reserved:
        reserved.add("--split")
    if conflicts := reserved & {word.partition("=")[0] for word in extra_flags}:
        raise UsageError(f"the study {name} sets {min(conflicts)} itself. Drop it, or edit tools/studies.py.")

    commands = build_commands(study, full, extra_flags, seed=0).values()
    for config in map(launch.parse_config, commands):
        if study.task and config.task != study.task:
            raise UsageError(f"the study {name} is for {study.task}, and {config.dataset} is for {config.task}.")
    if len(set(map(launch.get_run_name, commands))) < len(commands):
        raise UsageError(f"with these flags, two settings of the study {name} are the same run. Drop a flag.")


def read_measurements(directories: list[Path], quantity: str) -> list[float]:
    """For each seed, the "score" or the training "seconds"."""
    if quantity == "seconds":
        return [sum(plot.read_columns(directory / "log.csv")["train_seconds"][1]) for directory in directories]
    return [launch.read_result(directory)["score"] for directory in directories]


def format_table(study: Study, directories: Directories) -> str:
    rows = [["", study.axis, SCORE_LABELS[study.task], "seconds"]]
    for key, runs in directories.items():
        score = format_mean_std(read_measurements(runs, "score"), digits=1 if study.task == "segmentation" else 2)
        rows.append([*key, score, f"{statistics.mean(read_measurements(runs, 'seconds')):.0f}"])
    if study.published:
        for row, cell in zip(rows, ["published", *study.published], strict=True):
            row.insert(3, str(cell))
    return format_markdown(rows)


def draw_distance(axis: Any, study: Study, directories: Directories) -> None:
    for series, setting in study.commands:
        curves = [plot.read_columns(run / "log.csv")["distance"] for run in directories[series, setting]]
        means = [statistics.mean(seeds) for seeds in zip(*(values for _, values in curves), strict=True)]
        axis.plot(curves[0][0], means, ".-", label=f"{study.axis}: {setting}")
    axis.set(xlabel="step", ylabel="mean squared difference of predictions", ylim=(0, None))


def draw_scores(axis: Any, study: Study, directories: Directories) -> None:
    """A dot for each seed, and a line through the means where the settings are numbers."""
    settings = list(dict.fromkeys(setting for _, setting in study.commands))
    series_names = list(dict.fromkeys(series for series, _ in study.commands))
    style = "o-" if settings[0][0].isdigit() else "o"
    for index, name in enumerate(series_names):
        keys = [key for key in study.commands if key[0] == name]
        offset = 0.06 * (index - (len(series_names) - 1) / 2)
        positions = [settings.index(setting) + offset for _, setting in keys]
        values = [read_measurements(directories[key], study.figure) for key in keys]
        axis.plot(positions, values, f"C{index}.", alpha=0.5)
        axis.plot(positions, list(map(statistics.mean, values)), f"C{index}{style}", label=name)

    if study.add_baseline:
        baseline = read_measurements(directories[BASELINE_KEY], study.figure)
        axis.axhline(statistics.mean(baseline), color="gray", linestyle="--", label="supervised")
        axis.axhspan(min(baseline), max(baseline), color="gray", alpha=0.15)
    axis.set_xticks(range(len(settings)), [setting.replace(" ", "\n", 1) for setting in settings])
    axis.set(xlabel=study.axis, ylabel="seconds" if study.figure == "seconds" else SCORE_LABELS[study.task])
    axis.set(xlim=(-0.4, len(settings) - 0.6), ylim=(0 if study.task == "classification" else None, None))


def draw_study(study: Study, directories: Directories) -> Any:
    if study.figure == "curves":
        runs = {f"{series}, {setting} labels": directories[series, setting][0] for series, setting in study.commands}
        figure = plot.draw_runs(runs, only_panel=SCORE_LABELS[study.task])
    else:
        figure, (axis,) = plot.create_figure(1, 1, 7, 4.2)
        draw = draw_distance if study.figure == "distance" else draw_scores
        draw(axis, study, directories)
        axis.grid(alpha=0.3)
        plot.add_legend(figure, *axis.get_legend_handles_labels())
    figure.suptitle(study.title)
    return figure


def main(argv: Sequence[str] | None = None) -> None:
    titles = {name: study.title for name, study in get_studies(full=False).items()}
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="studies:\n" + "\n".join(f"  {name:10} {title}" for name, title in titles.items()),
        formatter_class=argparse.RawTextHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("study", choices=[*titles, "all"], metavar="STUDY", help="all is every study except papers")
    parser.add_argument("--full", action="store_true", help="on CIFAR-10 or VOC, not on MNIST or the shapes")
    parser.add_argument("--out", type=Path, help="default: studies/small or studies/full")
    launch.add_flags(parser)
    args, extra_flags = parser.parse_known_args(argv)
    seeds = launch.get_seeds(args, extra_flags)
    output_directory = args.out or Path("studies", "full" if args.full or args.study == "papers" else "small")

    # Fail before training if matplotlib is missing or a flag is invalid.
    plot.create_figure(1, 1)
    studies = get_studies(args.full)
    names = [name for name in studies if name != "papers"] if args.study == "all" else [args.study]
    for name in names:
        validate_flags(name, studies[name], args.full, extra_flags)

    for name in names:
        study = studies[name]
        directories: Directories = {}
        jobs = {}
        for seed in seeds:
            for key, command in build_commands(study, args.full, extra_flags, seed).items():
                directory = output_directory / "runs" / launch.get_run_name(command)
                directories.setdefault(key, []).append(directory)
                jobs[directory] = command
        launch.run_jobs(jobs, args.jobs)

        description = " ".join([f"seeds: {args.seeds}", *extra_flags])
        text = f"{study.title} ({description})\n\n{format_table(study, directories)}"
        write_text(output_directory / f"{name}.md", text)
        print(text)
        plot.save_figure(draw_study(study, directories), output_directory / f"{name}.png")


if __name__ == "__main__":
    with common.handle_usage_errors():
        main()
