"""tools.compare: its entries, baselines, statistics, tables and figure."""

import csv
import json
import shlex
from pathlib import Path
from unittest import mock

import pytest

import mean_teacher
import pi_model
from plumbing.training.output_directory import write_config
from tools import compare, comparison_report, intervals, launch, pairing, plot, tables, variant

from .helpers import build_argv, import_fork, raises_usage_error

pytest.importorskip("matplotlib")
EXTRA_SETTING = {"    epochs: int": "    bonus: float = 0.0\n    epochs: int"}
OWN_NETWORK = {"student = common.build_network(config, data)": "student = common.build_network(config, data).float()"}


def write_run(directory, command, score=None):
    """A synthetic finished run. By default the baseline scores 40 + seed, and a method 30 - bonus * (1 + seed)."""
    config = launch.parse_config(command)
    if score is None:
        score = 40 + config.seed if config.supervised else 30 - getattr(config, "bonus", 0) * (1 + config.seed)
    network = "student" if config.supervised else "teacher"
    result = dict(metric=config.metric, score=score, network=network, script=Path(command[0]).stem)
    result |= dict(classes=["=cat", "dog"], per_class=[score, None])

    directory.mkdir(parents=True, exist_ok=True)
    write_config(directory, config)
    (directory / "result.json").write_text(json.dumps(result))
    (directory / "labeled.txt").write_text(str(config.labeled))
    (directory / "log.csv").write_text(f"step,other_{config.metric},{network}_{config.metric}\n1,0,60\n2,0,{score}")
    return str(directory)


def write_runs(name, command, scores):
    commands = [[*command.split(), "--seed", str(seed)] for seed in range(len(scores))]
    return [write_run(Path(f"{name}{seed}"), commands[seed], score) for seed, score in enumerate(scores)]


@pytest.fixture
def baselines():
    """Jobs write synthetic runs, and no figure is saved. The list gets the Config of each baseline."""
    configs = []

    def run_jobs(jobs, cpu_job_count):
        for directory, command in jobs.items():
            write_run(directory, command)
        configs.extend(launch.parse_config(command) for command in jobs.values() if "--supervised" in command)

    with mock.patch.object(launch, "run_jobs", run_jobs), mock.patch.object(plot, "save_figure"):
        yield configs


def run_compare(entries, flags=""):
    return compare.main([*shlex.split(entries), "--dataset", "shapes-cls", "--seeds", "1", *flags.split()])


def read_table(name="compare"):
    with open(f"studies/compare/{name}.csv", encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


# Entries and baselines


@pytest.mark.usefixtures("in_process_jobs")
def test_real_runs_give_every_file():
    (row,) = compare.main(["mean_teacher.py --alpha 0.5", "--seeds", "1", *build_argv("shapes-seg")])
    assert row.runs[0]["split"] == row.baselines[0]["split"]
    assert read_table()[1][0::5] == ["Mean Teacher, --alpha 0.5", "none: one seed"]
    assert Path("studies/compare/compare.png").read_bytes().startswith(b"\x89PNG")
    assert Path("studies/compare/compare.pdf").read_bytes().startswith(b"%PDF")
    assert "| Mean Teacher, --alpha 0.5 |" in Path("studies/compare/compare.md").read_text("utf-8")
    assert "Mean Teacher, -{}-alpha 0.5 &" in Path("studies/compare/compare.tex").read_text("utf-8")


def test_a_fork_is_paired_with_the_shared_baseline_and_with_its_parent(baselines):
    import_fork(mean_teacher, EXTRA_SETTING, "mine")
    run_compare("mean_teacher.py 'mine.py --bonus 2'", "--seeds 3")
    assert [config.seed for config in baselines] == [0, 1, 2]

    # The fork's errors are 28, 26 and 24. The margin is 4.303 / √3 = 2.484 standard deviations of the gains.
    fork = ["mine, --bonus 2", "26.00 ± 2.00"]
    assert [row[:6] for row in read_table()[1:]] == [
        ["Mean Teacher", "30.00 ± 0.00", "Baseline", "41.00 ± 1.00", "+11.00", "(+8.52, +13.48)"],
        [*fork, "Baseline", "41.00 ± 1.00", "+15.00", "(+7.55, +22.45)"],
        [*fork, "Mean Teacher", "30.00 ± 0.00", "+4.00", "(-0.97, +8.97)"],
    ]


@pytest.mark.parametrize("sweep", ["alpha=0.5,0.9", "threshold=0.5,0.9", "lr=1,2", "epochs=1,2", "pool=10,20"])
def test_a_sweep_over_a_tuning_flag_has_one_baseline_with_its_own_recipe(sweep, baselines):
    assert len(run_compare("mean_teacher", f"--sweep {sweep}")) == 2
    assert [(config.lr, config.epochs, config.pool) for config in baselines] == [(0.005, 20, 0)]


def test_an_entry_overrides_a_flag_for_every_run_but_not_for_its_baseline(baselines):
    (row,) = run_compare("'pi_model --epochs 3 --backbone=resnet8w --no-jitter'", "--epochs 7")
    assert ("epochs", "3") in row.runs[0]["settings"]
    assert [(config.epochs, config.backbone, config.jitter) for config in baselines] == [(7, "resnet8w", True)]


@pytest.mark.parametrize(
    ("flag", "dataset"),
    [("--no-group-sources", "shapes-cls"), ("--center-crop", "shapes-cls"), ("--tile 64", "shapes-seg")],
)
def test_a_flag_that_changes_the_data_reaches_the_baseline(flag, dataset, baselines):
    run_compare(f"pi_model 'pi_model {flag}'", f"--dataset {dataset}")
    assert len({(config.group_sources, config.center_crop, config.tile) for config in baselines}) == 2


def test_a_sweep_over_the_labels_has_a_baseline_and_a_parent_for_each_value(baselines):
    run_compare("pi_model mean_teacher", "--sweep labeled=8,16")
    assert [config.labeled for config in baselines] == [8, 16]
    assert [(row[0], row[2]) for row in read_table()[1:]] == [
        ("Pi model, --labeled 8", "Baseline, --labeled 8"),
        ("Pi model, --labeled 16", "Baseline, --labeled 16"),
        ("Mean Teacher, --labeled 8", "Baseline, --labeled 8"),
        ("Mean Teacher, --labeled 16", "Baseline, --labeled 16"),
        ("Pi model, --labeled 16", "Pi model, --labeled 8"),
        ("Mean Teacher, --labeled 8", "Pi model, --labeled 8"),
        ("Mean Teacher, --labeled 16", "Pi model, --labeled 16"),
    ]


def test_a_sweep_over_a_flag_of_the_fork_trains_the_parent_once(baselines):
    import_fork(mean_teacher, EXTRA_SETTING, "mine")
    rows = run_compare("mean_teacher mine", "--sweep bonus=1,3")
    assert [row.name for row in rows] == ["Mean Teacher", "mine, --bonus 1", "mine, --bonus 3"]
    assert [(row[2], row[4]) for row in read_table()[-2:]] == [("Mean Teacher", "+1.00"), ("Mean Teacher", "+3.00")]


@pytest.mark.parametrize(
    ("dataset", "replacements", "expected_count"),
    [
        ("shapes-cls", {".square()": ".abs()", "-12.5": "-10"}, 1),
        ("shapes-cls", {"    epochs:": "    threshold: float = 0.5\n    epochs:"}, 1),
        ("shapes-cls", {"labeled=12": "labeled=20"}, 2),
        ("shapes-cls", OWN_NETWORK, 2),
        ("cifar10", {".square()": ".abs()", "flag(100.0": "flag(50.0"}, 1),
        ("cifar10", {"-12.5": "-10"}, 2),
        ("cifar10", {"80 / 300": "0.1"}, 2),
    ],
)
def test_a_fork_shares_the_baseline_unless_its_edit_changes_that(dataset, replacements, expected_count, baselines):
    import_fork(mean_teacher, replacements)
    rows = run_compare("mean_teacher fork", f"--dataset {dataset}")
    assert len(baselines) == expected_count
    assert rows[1].baselines[0]["name"] == ("Baseline" if expected_count == 1 else "Baseline of fork")


@pytest.mark.parametrize(("dataset", "expected_count"), [("shapes-seg", 1), ("cifar10", 2)])
def test_the_scripts_share_a_baseline_except_dual_teacher_on_cifar10(dataset, expected_count, baselines):
    run_compare(" ".join(variant.SCRIPTS), f"--dataset {dataset}")
    assert len(baselines) == expected_count


def test_only_a_patch_to_the_baselines_code_gets_a_separate_baseline(baselines):
    entries = "dual_teacher 'dual_teacher --change uniform_drop' 'dual_teacher --change other_domain=all'"
    rows = run_compare(entries, "--dataset shapes-seg")
    assert [row.baselines[0]["name"] for row in rows] == ["Baseline", "Baseline", "Baseline, --change other_domain=all"]


def test_paths_may_contain_spaces(baselines):
    Path("my forks").mkdir()
    Path("my forks/spaced.py").write_text(Path(pi_model.__file__).read_text("utf-8"), "utf-8")
    write_run(Path("my runs/a --b"), ["mean_teacher", "--dataset", "shapes-cls"], 33)
    rows = run_compare("'my runs/a --b' 'my forks/spaced.py' 'my forks/spaced.py --lr 0.1'")
    assert [row.name for row in rows] == ["Mean Teacher", "spaced", "spaced, --lr 0.1"]
    assert [row.compute_gains() for row in rows] == [[7], [10], [10]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("'pi_model --seed 3'", "--first-seed"),
        ("'pi_model --supervised'", "drop --supervised"),
        ("'pi_model --alpha 0.9'", "unrecognized arguments"),
        ("'pi_model --split \"a'", "Check its quotes"),
        ("'. --lr 1'", "cannot change the finished run"),
        ("pi_model 'pi_model --dataset shapes-seg'", "different data sets"),
        ("pi_model --sweep seed=1,2", "--first-seed"),
        ("pi_model --sweep lr", "as in: --sweep"),
        ("pi_model --sweep lr=1 --sweep epochs=1", "give --sweep once"),
        ("pi_model --sweep alpha=0.5,0.9", "has the flag --alpha"),
        ("pi_model --sweep lr=0.1,0.10", "are the same run"),
    ],
)
def test_invalid_entries_are_rejected_before_training(arguments, message, baselines):
    with raises_usage_error(message):
        run_compare(arguments)
    assert not baselines


# Finished runs


def test_finished_runs_are_named_by_their_settings_and_paired_on_common_seeds(baselines):
    command = "mean_teacher --dataset shapes-seg"
    directories = write_runs("parent", command, [50, 56, 53])
    directories += write_runs("child", f"{command} --alpha 0.9", [51, 55])
    directories += write_runs("baseline", f"{command} --supervised", [48, 49])
    compare.main(directories)
    assert Path("studies/compare/compare.md").read_text("utf-8").splitlines()[2::2] == [
        "| Mean Teacher | 53.0 ± 3.0 | Baseline | 48.5 ± 0.7 | +4.5 | (-27.3, +36.3) | +2.0, +7.0 |",
        "| Mean Teacher, --alpha 0.9 | 53.0 ± 2.8 | Mean Teacher | 53.0 ± 3.0 | +0.0 | (-12.7, +12.7) | +1.0, -1.0 |",
    ]
    assert read_table("compare-classes") == [
        ["class", "Mean Teacher", "Mean Teacher, --alpha 0.9", "Baseline"],
        ["'=cat", "53.0", "53.0", "48.5"],
        ["dog", "n/a", "n/a", "n/a"],
    ]


def test_runs_without_a_common_seed_have_no_gain(baselines):
    compare.main([write_run(Path("a"), ["pi_model"]), write_run(Path("b"), ["mean_teacher", "--seed", "1"])])
    assert read_table()[-1] == ["Mean Teacher", "30.00", "Pi model", "30.00", "", "none: no common seed", ""]


def test_a_run_takes_a_baseline_with_its_split_and_prefers_its_own_script():
    import_fork(pi_model, {})
    commands = {
        "other-split": "pi_model --supervised --labeled 16",
        "fork-baseline": "fork --supervised",
        "shared-baseline": "mean_teacher --supervised",
        "pi": "pi_model",
        "fork": "fork",
    }
    for name, command in commands.items():
        write_run(Path(name), [*command.split(), "--dataset", "shapes-cls"])
    rows = pairing.group_runs([pairing.read_run(Path(name)) for name in commands])
    assert [(row.name, [run["directory"].name for run in row.baselines.values()]) for row in rows] == [
        ("Pi model", ["shared-baseline"]),
        ("fork", ["fork-baseline"]),
        ("Baseline of Pi model", []),
    ]
    with raises_usage_error("repeats another run"):
        compare.main(["pi", "pi"])


@pytest.mark.parametrize(
    ("degrees_of_freedom", "expected"), [(1, 12.706), (2, 4.303), (4, 2.776), (9, 2.262), (30, 2.042), (1000, 1.962)]
)
def test_the_critical_value_matches_the_t_table(degrees_of_freedom, expected):
    assert intervals.compute_t_critical_value(degrees_of_freedom) == pytest.approx(expected, abs=5e-4)


# Tables


@pytest.mark.parametrize(
    ("name", "expected_markdown", "expected_csv", "expected_latex"),
    [
        ("=SUM(A1,B1)", "=SUM(A1,B1)", "'=SUM(A1,B1)", "=SUM(A1,B1)"),
        ("-1", "-1", "'-1", "-1"),
        ("a|b\r\nc", r"a\|b c", "a|b\r\nc", r"a\textbar{}b c"),
        ("<b>&", "&lt;b&gt;&amp;", "<b>&", r"\textless{}b\textgreater{}\&"),
        ("[a](b)*", r"\[a\](b)\*", "[a](b)*", "{[}a](b){*}"),
        ("_a_b__", r"\_a_b\_\_", "_a_b__", r"\_a\_b\_\_"),
        (r"\x{5%}#$", r"\\x{5%}#\$", r"\x{5%}#$", r"\textbackslash{}x\{5\%\}\#\$"),
        ("~^`", r"\~^\`", "~^`", r"\textasciitilde{}\textasciicircum{}\textasciigrave{}"),
    ],
)
def test_a_name_stays_text_and_a_number_stays_a_number(name, expected_markdown, expected_csv, expected_latex):
    tables.write_tables([["class", name, "b"], [name, "-0.3", "-1+2"]], Path("studies/compare/lr0.1"))
    assert read_table("lr0.1") == [["class", expected_csv, "b"], [expected_csv, "-0.3", "'-1+2"]]
    markdown = Path("studies/compare/lr0.1.md").read_text("utf-8")
    assert markdown.splitlines()[1:] == ["| --- | --- | --- |", f"| {expected_markdown} | -0.3 | -1+2 |"]
    latex = Path("studies/compare/lr0.1.tex").read_text("utf-8")
    assert latex.splitlines()[4:] == [rf"{expected_latex} & -0.3 & -1+2 \\", r"\hline", r"\end{tabular}"]


# Figures


def test_the_curve_is_the_mean_of_the_reported_network_with_a_band_of_one_standard_deviation():
    directories = write_runs("run", "mean_teacher", [10, 20, 30])
    Path("run0/log.csv").write_text("step,teacher_error\n0.5,99\n1,60\n2,10")  # evaluated more often
    (row,) = pairing.group_runs([pairing.read_run(Path(directory)) for directory in directories])
    axis = comparison_report.draw_series([row.runs], "error").axes[0]
    assert axis.lines[0].get_xydata().tolist() == [[1, 60], [2, 20]]
    assert set(map(tuple, axis.collections[0].get_paths()[0].vertices)) == {(1, 60), (2, 10), (2, 30)}


@pytest.mark.parametrize("name", ["_short", "a long name of a run " * 2, "W" * 100], ids=["short", "long", "wide"])
def test_the_legend_is_inside_the_figure_and_below_the_panels(name):
    (directory,) = write_runs("run", "mean_teacher", [10])
    figure = plot.draw_runs({f"{name}{index}": Path(directory) for index in range(8)})
    figure.draw_without_rendering()
    (legend,) = figure.legends
    box = legend.get_window_extent()
    assert len(legend.get_texts()) == 11  # 8 runs and 3 line styles
    assert 0 <= box.x0 < box.x1 <= figure.bbox.x1
    assert 0 <= box.y0 < box.y1 <= figure.axes[0].get_tightbbox().y0
