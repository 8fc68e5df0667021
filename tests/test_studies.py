"""The studies, the patches to the scripts, and the figures."""

import shlex
import shutil
import subprocess
import sys
from dataclasses import fields
from pathlib import Path
from unittest import mock

import pytest
import torch

import common
import dual_teacher
import mean_teacher
import pi_model
import plumbing
from plumbing.config import get_hyperparameters
from plumbing.training.checkpoints import load_checkpoint
from tools import ablate, launch, plot, predict, toy, variant
from tools.studies import get_studies

from .helpers import (
    ROOT,
    build_argv,
    create_random_image,
    flatten_parameters,
    import_fork,
    parametrize_tasks,
    raises_usage_error,
    record_calls,
    resume_run,
    save_image,
    train_script,
)

pytest.importorskip("matplotlib")
SHORT_FLAGS = shlex.split("--crop 32 --batch-size 4 --steps-per-epoch 2 --epochs 3 --precision fp32 --device cpu")
ONE_STEP = "--epochs 1 --steps-per-epoch 1"
SEGMENTATION_STUDIES = [name for name, study in get_studies(full=False).items() if study.task == "segmentation"]


def run_command(*command):
    with record_calls(common, "Run") as calls:
        variant.main(command)
    return calls[0].result


def train_variant(script_name, dataset, change, *flags):
    return run_command(script_name, "--change", change, *build_argv(dataset, *flags))


def import_patched(script, name):
    return variant.import_variant(script, [name])


def get_weight_bytes(run):
    return flatten_parameters(run.state[run.reported]).numpy().tobytes()


@pytest.fixture
def trained_weights():
    """Jobs are trained in this process. The list gets the final weights of each."""
    weights = []

    def run_jobs(jobs, cpu_job_count):
        for directory, command in jobs.items():
            weights.append(get_weight_bytes(run_command(*command, "--out", str(directory))))

    with mock.patch.object(launch, "run_jobs", run_jobs):
        yield weights


# Studies


@pytest.mark.parametrize("full", [False, True])
def test_the_settings_of_a_study_differ_in_their_script_or_hyperparameters(full):
    for name, study in get_studies(full).items():
        commands = ablate.build_commands(study, full, [], seed=0).values()
        runs = {(command[0], str(get_hyperparameters(launch.parse_config(command)))) for command in commands}
        assert len(runs) == len(commands) > 1, name


def test_a_study_with_two_equal_settings_is_rejected():
    study = get_studies(full=False)["weight"]
    ablate.validate_flags("weight", study, False, [])
    study.commands["Mean Teacher", "duplicate"] = "mean_teacher --weight 6.0"
    with raises_usage_error("are the same run"):
        ablate.validate_flags("weight", study, False, [])


@pytest.mark.parametrize(
    "name", [name for name in get_studies(full=False) if name not in ("backbone", "papers", "labels", "curves")]
)
def test_every_setting_changes_the_weights_and_the_study_gets_a_table_and_a_figure(name, trained_weights):
    study = get_studies(full=False)[name]
    flags = [*SHORT_FLAGS, "--dataset", "shapes-cls" if study.task == "classification" else "shapes-seg"]
    commands = list(ablate.build_commands(study, False, flags, seed=0).values())
    ablate.main([name, "--seeds", "1", *flags])

    # A repeated run has identical weights, so different weights are due to the setting.
    assert get_weight_bytes(run_command(*commands[0])) == trained_weights[0]
    assert len(set(trained_weights)) == len(commands)
    assert Path(f"studies/small/{name}.md").read_text("utf-8").count("\n| ") == len(commands) + 2
    assert Path(f"studies/small/{name}.png").stat().st_size > 5000


@pytest.mark.parametrize(
    ("name", "expected_row"),
    [("papers", "| Dual Teacher | VOC, 1,464 | 50.00 | 78.2 | 7 |"), ("curves", "| Pi model | 100 | 50.00 | 7 |")],
)
def test_studies_of_downloaded_data_get_their_table(name, expected_row):
    def write_results(jobs, cpu_job_count):
        for directory in jobs:
            directory.mkdir(parents=True)
            (directory / "result.json").write_text('{"score": 50}')
            (directory / "log.csv").write_text("step,train_seconds,student_error\n1,7,50")

    with mock.patch.object(launch, "run_jobs", write_results):
        ablate.main([name, "--seeds", "1", "--out", "out"])
    assert expected_row in Path(f"out/{name}.md").read_text("utf-8")


@pytest.mark.parametrize("name", SEGMENTATION_STUDIES)
def test_a_segmentation_study_accepts_a_directory_and_a_recipe(name, dataset_directory):
    Path("split.txt").write_text("train0\ntrain1")
    flags = ["--dataset", str(dataset_directory), "--split", "split.txt", "--small", "--weights", "none"]
    study = get_studies(full=False)[name]
    ablate.validate_flags(name, study, False, flags)
    for config in map(launch.parse_config, ablate.build_commands(study, False, flags, seed=0).values()):
        assert (config.dataset, config.weights) == (str(dataset_directory), "none")
        assert config.size == common.BASELINES["scratch segmentation"]["size"]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("alpha --seed 7", "--first-seed"),
        ("alpha --seed=7", "--first-seed"),
        ("labels --labeled 20", "sets --labeled itself"),
        ("alpha --alpha=0.5", "sets --alpha itself"),
        ("alpha --supervised", "sets --supervised itself"),
        ("alpha --dataset shapes-seg", "is for classification"),
        ("teachers --dataset shapes-cls", "is for segmentation"),
    ],
)
def test_flags_that_would_make_a_table_wrong_are_rejected(command, message):
    with raises_usage_error(message):
        ablate.main(command.split())


# Launching


def test_a_run_is_reused_only_while_its_code_and_data_are_unchanged(dataset_directory, monkeypatch):
    def get_name(replacements):
        import_fork(pi_model, replacements)
        return launch.get_run_name(["fork", *build_argv(dataset_directory)])

    original = get_name({})
    assert get_name({"import math": "import math  # a comment"}) == original
    assert get_name({".square()": ".abs()"}) != original

    shutil.copytree(ROOT / "plumbing", "copy", ignore=shutil.ignore_patterns("__pycache__"))
    with monkeypatch.context() as context:
        context.setattr(plumbing, "__file__", "copy/__init__.py")
        assert get_name({}) == original
        Path("copy/training/run.py").write_text("changed = True")
        assert get_name({}) != original

    save_image(create_random_image(9), dataset_directory / "unlabeled/new.png")
    assert get_name({}) != original


def test_a_job_runs_in_a_subprocess_and_is_then_reused(dataset_directory, capsys):
    jobs = {Path("run").resolve(): ["pi_model", *build_argv(dataset_directory)]}
    launch.run_jobs(jobs, 1)
    assert launch.read_result(Path("run"))["score"] > 0
    with mock.patch.object(launch.subprocess, "run") as run_subprocess:
        launch.run_jobs(jobs, 1)
    run_subprocess.assert_not_called()
    assert "Reusing 1 of 1 runs" in capsys.readouterr().out


# Patches


@pytest.mark.parametrize("name", variant.PATCHES)
def test_a_patch_adds_one_setting_and_applies_with_git_too(name):
    target = variant.get_patch_target(name)
    script = variant.import_script(target)
    original, patched = (
        {setting.name for setting in fields(module.Config)} for module in (script, import_patched(script, name))
    )
    assert patched == original | {name} != original

    if not shutil.which("git"):
        pytest.skip("git is not installed")
    shutil.copy(ROOT / target, target)
    subprocess.run(["git", "apply", "--whitespace=error", ROOT / f"tools/patches/{name}.patch"], check=True)
    assert Path(target).read_text("utf-8") == variant.apply_patches((ROOT / target).read_text("utf-8"), [name])


def test_patches_can_be_combined():
    changes = "--change loss_family=0.5 --change without=teacher-noise"
    config = train_variant("mean_teacher", "shapes-cls", "two_heads=2", ONE_STEP, changes).config
    assert (config.two_heads, config.loss_family, config.without) == (2, 0.5, "teacher-noise")


@pytest.mark.parametrize("network", ["student", "teacher"])
@pytest.mark.parametrize(("kind", "flags"), [("noise", "--no-jitter --shift 0"), ("augmentation", "--noise 0")])
def test_without_removes_input_noise_from_the_named_network_only(network, kind, flags):
    with record_calls(common.Network, "forward") as passes, record_calls(common, "create_weak_view") as views:
        run = train_variant("mean_teacher", "shapes-cls", f"without={network}-{kind}", ONE_STEP, flags)
    clean_inputs = run.data.normalize(views[0].result.images)
    assert [call.self for call in passes if torch.equal(call.images, clean_inputs)] == [run.state[network]]


@pytest.mark.parametrize("network", ["student", "teacher"])
def test_without_removes_dropout_from_the_named_network_only(network):
    state = train_variant("mean_teacher", "shapes-cls", f"without={network}-dropout", ONE_STEP).state
    rates = {name: state[name].head[0].p for name in ("student", "teacher")}
    assert rates == {"student": 0.5, "teacher": 0.5} | {network: 0}


def test_the_loss_family_ranges_from_mse_to_kl():
    compute_loss = import_patched(mean_teacher, "loss_family").compute_family_loss
    p = torch.tensor([[0.7, 0.2, 0.1]])
    q = torch.tensor([[0.3, 0.3, 0.4]])
    assert compute_loss(q, p, torch.ones(1), 1e-3).item() == pytest.approx(0.26 / 3, rel=0.01)
    assert compute_loss(q, p, torch.ones(1), 1).item() == pytest.approx(2 / 9 * (p * (p / q).log()).sum().item())


@pytest.mark.parametrize(
    ("coupling", "weight", "expected"),
    [(0, 0, False), (0, 1, True), (1, 0, True)],
    ids=["labels", "consistency", "coupling"],
)
def test_the_second_head_gets_gradients_from_consistency_and_coupling_but_not_from_labels(coupling, weight, expected):
    run = train_variant("mean_teacher", "shapes-cls", f"two_heads={coupling}", "--weight", weight)
    assert bool(run.optimizer.state[run.state["second_head"].bias]["exp_avg"].any()) == expected


@parametrize_tasks
def test_a_run_with_two_heads_predicts_with_the_first(dataset):
    run = train_variant("mean_teacher", dataset, "two_heads=1", ONE_STEP)
    teacher = run.state["teacher"].eval()
    images = torch.rand(1, 3, 32, 32)
    forward_two_heads = import_patched(mean_teacher, "two_heads").forward_two_heads
    expected, _ = forward_two_heads(teacher, run.state["second_head"], run.data.normalize(images))
    torch.testing.assert_close(predict.load_run(run.directory, "cpu").model(images), expected)


@pytest.mark.parametrize(
    ("value", "flags", "expected"),
    [
        ("labeled", "", {True: True, False: False}),
        ("all", "", {True: True, False: True}),
        ("all", "--supervised", {True: True}),
    ],
)
def test_other_domain_shifts_the_named_training_images(value, flags, expected):
    with record_calls(common, "create_weak_view") as views:
        data = train_variant("dual_teacher", "shapes-seg", f"other_domain={value}", ONE_STEP, flags).data
    batch = views[0].batch
    original = next(common.Data.iterate_batches(data, 0))
    is_labeled = (batch.indices < len(data.labeled)).tolist()
    is_shifted = (batch.images != original.images).flatten(1).any(1).tolist()
    assert set(zip(is_labeled, is_shifted, strict=True)) == set(expected.items())


def test_the_distance_is_logged_and_does_not_change_training():
    run = train_variant("dual_teacher", "shapes-seg", "distance")
    assert get_weight_bytes(run) == get_weight_bytes(train_script(dual_teacher, "shapes-seg"))
    assert run.history.rows[-1]["distance"] > 0

    compute_distance = import_patched(dual_teacher, "distance").compute_distance
    assert compute_distance(run.state["student"], run.state["student"], run.data) == 0


def test_average_teachers_takes_the_mean_probabilities_of_the_trained_teachers():
    with record_calls(common.Network, "forward") as passes, record_calls(common.Run, "record_views") as views:
        run = train_variant("dual_teacher", "shapes-seg", "average_teachers", "--steps-per-epoch 1")
    teachers = list(run.state["teachers"])
    teacher_passes = [call for call in passes if call.self in teachers and call.images.shape == (4, 3, 32, 32)]
    first_epoch, first, second = (call.result.softmax(1) for call in teacher_passes)
    torch.testing.assert_close(views[0].targets, first_epoch)
    torch.testing.assert_close(views[1].targets, (first + second) / 2)


def test_uniform_drop_gives_every_block_the_same_rate():
    with record_calls(common.Network, "forward") as passes:
        train_variant("dual_teacher", "shapes-seg", "uniform_drop", ONE_STEP, "--drop-rate 0.3")
    (drop_rates,) = [call.drop_rates for call in passes if call.drop_rates is not None]
    assert drop_rates[0].tolist() == pytest.approx([0.3] * 3)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("pi_model --change uniform_drop", "does not apply.*dual_teacher.py"),
        ("mean_teacher --change without=all", "invalid choice"),
        ("mean_teacher --change two_heads", "expected one argument"),
        ("mean_teacher --change loss_family=2", "from 0 to 1"),
        ("mean_teacher --change two_heads=1 --change two_heads=2", "given twice"),
        ("mean_teacher --change unknown", "there is no --change unknown"),
    ],
)
def test_an_invalid_change_is_rejected(command, message):
    with raises_usage_error(message):
        variant.parse_command(command.split())


def test_a_run_resumes_only_with_its_change():
    expected = train_variant("dual_teacher", "shapes-seg", "uniform_drop")
    with mock.patch.object(common.Run, "evaluate", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        train_variant("dual_teacher", "shapes-seg", "uniform_drop", "--out interrupted")
    with raises_usage_error("uniform_drop"):
        resume_run(dual_teacher, "interrupted")
    assert get_weight_bytes(run_command("dual_teacher", "--resume", "interrupted")) == get_weight_bytes(expected)


def test_the_printed_resume_command_runs_the_patched_script(dataset_directory, capsys):
    with mock.patch.object(common.Run, "evaluate", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        train_variant("dual_teacher", dataset_directory, "distance", "--out run")
    command = capsys.readouterr().out.partition("continue with: python ")[2].splitlines()[0]
    subprocess.run([sys.executable, *shlex.split(command)], check=True, capture_output=True)
    assert "distance" in load_checkpoint(Path("run"))["log"][1]


# Figures


def test_the_plot_shows_every_column_and_each_network_of_each_run():
    run = train_script(mean_teacher, "shapes-cls")
    Path("other").mkdir()
    Path("other/log.csv").write_text("step,student_error,my_loss\n3,50,1\n6,40,2")
    axes = {axis.get_ylabel(): axis for axis in plot.draw_runs({"a": run.directory, "b": Path("other")}).axes}
    lines = axes["validation error (%)"].lines
    assert [line.get_linestyle() for line in lines] == ["-", "--", "-"]
    assert list(lines[1].get_ydata()) == pytest.approx([row["teacher_error"] for row in run.history.rows])
    assert list(axes["my_loss"].lines[0].get_ydata()) == [1, 2]
    assert len(axes) == 7


def test_the_plot_accepts_a_log_from_a_spreadsheet_and_any_output_name():
    Path("run").mkdir()
    Path("run/log.csv").write_bytes('\ufeff"epoch";"step";"loss";\r\n1;3;0,5;\r\n2;6;1,5E-03;\r\n;;;\r\n'.encode())
    assert plot.read_columns(Path("run/log.csv")) == {"loss": ([3, 6], [0.5, 0.0015])}
    plot.main(["run", "--out", "run_lr0.01"])
    assert Path("run_lr0.01.png").exists()

    for text, message in ("", "no rows"), ("epoch,step,loss\n", "no rows"), ("step,loss\n1,#VALUE!", "#VALUE"):
        Path("run/log.csv").write_text(text)
        with raises_usage_error(message):
            plot.main(["run"])


def test_on_the_moons_every_method_beats_the_baseline():
    points, classes, _ = toy.create_moons()
    baseline, *others = ((toy.fit_moons(method)(points).argmax(1) != classes).sum() for method in toy.MOON_METHODS)
    assert max(others) < baseline / 2
