"""From defaults, a recipe and flags to a Config, in the four scripts and in a fork."""

import dataclasses
import re
from pathlib import Path
from typing import Literal
from unittest import mock

import pytest
import torch

import common
import dual_teacher
import mean_teacher
import pi_model
import temporal_ensembling
from plumbing.config import BaseSettings

from .helpers import (
    SCRIPTS,
    assert_same_checkpoint,
    build_argv,
    create_classification_directory,
    flatten_parameters,
    import_fork,
    interrupt_training,
    parametrize_scripts,
    parametrize_tasks,
    raises_usage_error,
    resume_run,
    start_python,
    train_script,
)

VIT = "vit_small_patch14_dinov2"
VARIANT_FLAGS = ["", "--small", "--small --weights none", "--small --backbone resnet18", f"--backbone {VIT}"]


@dataclasses.dataclass
class ExampleConfig(common.Settings):
    """With RECIPES, a script whose values the tests can state."""

    dataset: str = "cifar10"
    epochs: int = 1
    lr: float = 0.1
    loss: Literal["mse", "kl"] = "mse"


RECIPES = {
    "mnist": dict(epochs=2, lr=0.2),
    "classification": dict(epochs=3, lr=0.3),
    "small classification": dict(epochs=4, lr=0.4, backbone=VIT),
    "small resnet classification": dict(lr=0.5),
    "transformer classification": dict(lr=0.6),
}


def parse_flags(script, command_line):
    return common.read_flags(script.Config, script.RECIPES, command_line.split())


@parametrize_scripts
def test_without_flags_the_settings_are_the_class_defaults(script):
    replacements = {"    crop: int = ": "    crop: int = 1 + ", "    batch_size: int = ": "    batch_size: int = 2 * "}
    fork = import_fork(script, replacements)
    defaults = {setting.name: setting.default for setting in dataclasses.fields(fork.Config)}
    assert dataclasses.asdict(parse_flags(fork, "")) == defaults
    assert defaults["crop"] == script.Config.crop + 1


def test_a_source_has_no_defaults_for_training_settings():
    setting_names = {setting.name for setting in dataclasses.fields(BaseSettings)}
    assert setting_names & set(common.Source._fields) == {"crop", "size", "mirror"}


def test_a_run_prints_its_hyperparameters(capsys):
    train_script(dual_teacher, "shapes-seg", "--head-lr 3 --teachers 3 --labeled 17")
    words = capsys.readouterr().out.split()
    assert {"head_lr=3", "crop=32", "batch_size=4", "teachers=3", "labeled=17"} <= set(words)
    assert not [word for word in words if word.startswith(("zca=", "workers="))]


@pytest.mark.parametrize(
    ("arguments", "expected_epochs", "expected_lr"),
    [
        ({}, 1, 0.1),
        (dict(dataset="mnist"), 2, 0.2),
        (dict(dataset="mnist", epochs=1), 1, 0.2),
        (dict(dataset="shapes-cls"), 3, 0.3),
        (dict(small=True), 4, 0.4),
        (dict(small=True, backbone="resnet18"), 1, 0.5),
        (dict(dataset="mnist", backbone=VIT), 1, 0.6),
    ],
)
def test_flags_override_one_recipe_which_overrides_the_defaults(arguments, expected_epochs, expected_lr):
    config = ExampleConfig(**arguments)
    assert (config.epochs, config.lr) == (expected_epochs, expected_lr)


@parametrize_scripts
@pytest.mark.parametrize(
    ("arguments", "changes"),
    [
        ({}, dict(dataset="mnist")),
        (dict(dataset="mnist", epochs=3), dict(dataset="shapes-seg")),
        (dict(dataset="voc"), dict(small=True)),
        (dict(dataset="voc", small=True), dict(small=False)),
        (dict(dataset="voc", small=True), dict(backbone="resnet18")),
        (dict(dataset="cifar10"), dict(backbone=VIT)),
        (dict(dataset="mnist"), dict(supervised=True)),
    ],
)
def test_replace_equals_the_constructor_with_the_same_arguments(script, arguments, changes):
    actual = dataclasses.replace(script.Config(**arguments), **changes)
    expected = script.Config(**arguments | changes)
    assert actual == expected
    assert actual.segmentation == expected.segmentation


def test_replace_keeps_a_change_that_equals_the_old_recipes_value():
    config = dataclasses.replace(ExampleConfig(dataset="mnist"), dataset="shapes-cls", lr=0.2)
    assert (config.epochs, config.lr) == (3, 0.2)

    config = dataclasses.replace(ExampleConfig(dataset="mnist"), lr=0.2)
    assert dataclasses.replace(config, dataset="shapes-cls") == ExampleConfig(dataset="shapes-cls", lr=0.2)


def test_replace_keeps_an_assigned_attribute():
    config = ExampleConfig(dataset="mnist")
    config.epochs = 9
    assert dataclasses.replace(config, dataset="shapes-cls") == ExampleConfig(dataset="shapes-cls", epochs=9)


def test_replace_drops_the_values_that_were_inferred_from_the_old_data_set():
    config = pi_model.Config(dataset="shapes-seg")
    common.load_data(config)
    assert config.eval_every > 0
    assert dataclasses.replace(config, dataset="mnist") == pi_model.Config(dataset="mnist")


@parametrize_scripts
def test_a_constructed_config_trains_like_the_same_flags(script):
    config = script.Config(dataset="shapes-seg", epochs=1, steps_per_epoch=2, batch_size=2, device="cpu")
    parsed = parse_flags(script, "--dataset shapes-seg --epochs 1 --steps-per-epoch 2 --batch-size 2 --device cpu")
    assert config == parsed
    assert_same_checkpoint(script.train(config)["folder"], script.train(parsed)["folder"])


def test_a_constructed_config_is_validated():
    with raises_usage_error("--batch-size must be 2 or more"):
        pi_model.train(pi_model.Config(dataset="shapes-cls", batch_size=1))
    with raises_usage_error("--loss must be one of mse, kl, not l1"):
        common.load_data(ExampleConfig(dataset="shapes-cls", loss="l1"))
    with pytest.raises(TypeError, match="no setting 'learning_rate'"):
        pi_model.Config(learning_rate=1)


def test_a_literal_field_is_a_flag_with_choices():
    assert common.read_flags(ExampleConfig, RECIPES, ["--loss", "kl"]).loss == "kl"
    with raises_usage_error("--loss: invalid choice: 'l1'"):
        common.read_flags(ExampleConfig, RECIPES, ["--loss", "l1"])


@parametrize_scripts
def test_a_prefix_of_a_flag_is_rejected(script):
    with raises_usage_error("unrecognized arguments: --batch 4"):
        parse_flags(script, "--batch 4")


@parametrize_scripts
def test_help_lists_every_flag_with_the_start_here_group_first(script, capsys):
    with pytest.raises(SystemExit) as exit_info:
        parse_flags(script, "--help")
    assert not exit_info.value.code

    text = re.sub(r"\x1b\[[\d;]*m", "", capsys.readouterr().out)  # without colors
    _, *parts = re.split(r"^([a-z ]+):$", text, flags=re.MULTILINE)
    groups = dict(zip(parts[::2], parts[1::2], strict=True))
    assert list(groups)[:3] == ["options", "start here", "this method"]

    flags = {title: re.findall(r"^  --([\w-]+)", body, flags=re.MULTILINE) for title, body in groups.items()}
    assert flags["options"] == []
    assert {"dataset", "labeled", "supervised", "small", "resume"} <= set(flags["start here"])
    listed_names = [flag.replace("-", "_") for group in flags.values() for flag in group]
    assert sorted(listed_names) == sorted(setting.name for setting in dataclasses.fields(script.Config))


def test_a_plain_field_becomes_a_flag_and_is_kept_on_resume():
    fields = "    temperature: float = 1\n    sharpen: bool = False\n    scales: tuple[float, ...] = (1.0, 2.0)\n"
    fork = import_fork(pi_model, {"    passes: int": fields + "    passes: int"})
    interrupt_training(fork, "shapes-cls", "--temperature -0.5 --sharpen --scales 3 4 --labeled 8 --out run", step=4)
    config = parse_flags(fork, "--resume run")
    assert (config.temperature, config.sharpen, config.scales) == (-0.5, True, [3, 4])
    assert resume_run(fork, "run")["labeled"] == 8


def test_a_fork_can_have_a_default_factory_and_a_post_init():
    @dataclasses.dataclass
    class Config(pi_model.Config):
        scales: list[float] = dataclasses.field(default_factory=lambda: [1.0, 2.0])

        def __post_init__(self):
            self.scale_count = len(self.scales)

    assert Config().scales == [1, 2] and Config().scale_count == 2
    assert Config().scales is not Config().scales
    assert dataclasses.replace(Config(), scales=[3.0]).scale_count == 1

    config = common.read_flags(Config, {}, ["--scales", "3", "4", "5"])
    assert (config.scales, config.scale_count) == ([3, 4, 5], 3)


def test_an_unfused_optimizer_trains():
    line = "torch.optim.AdamW(parameters, weight_decay=config.weight_decay, fused=True)"
    fork = import_fork(pi_model, {line: "torch.optim.SGD(student.parameters())"})
    initial, trained = (train_script(fork, "shapes-cls", f"--lr {lr}").state["student"] for lr in (0, 0.1))
    assert not torch.equal(flatten_parameters(initial), flatten_parameters(trained))


def test_floats_can_be_logged_from_the_step_and_from_the_loop():
    replacements = {
        'return {"supervised"': 'return {"half": 0.5, "supervised"',
        "weight=weight))": 'weight=weight) | {"epoch_index": epoch})',
    }
    train_script(import_fork(pi_model, replacements), "shapes-cls", "--out run")
    header, _, last_row = (line.split(",") for line in Path("run/log.csv").read_text().splitlines())
    assert [last_row[header.index(name)] for name in ("half", "epoch_index")] == ["0.5", "1.0"]


@pytest.mark.parametrize(
    ("recipes", "message"),
    [({"shapes_seg": {}}, "has 'shapes_seg'"), ({"voc": {"learning_rate": 1}}, "'learning_rate'")],
)
def test_a_misspelled_recipe_is_rejected(recipes, message):
    with raises_usage_error(message):
        common.read_flags(pi_model.Config, recipes, build_argv("shapes-cls"))


@parametrize_scripts
def test_small_selects_its_recipe_for_any_real_data_set_and_flags_override_it(script, dataset_directory):
    for dataset in ("voc", "ade20k", "cifar10", dataset_directory):
        config = parse_flags(script, f"--dataset {dataset} --small --epochs 3")
        expected = script.RECIPES[f"small {config.task}"] | {"epochs": 3}
        assert {name: getattr(config, name) for name in expected} == expected
        assert not config.zca
    assert script.Config(dataset="mnist", small=True).backbone == script.Config(dataset="mnist").backbone


@parametrize_scripts
@pytest.mark.parametrize("dataset", ["voc", "cifar10"])
@pytest.mark.parametrize("flags", ["", "--supervised"])
def test_small_with_a_resnet_does_not_get_the_transformers_learning_rate(script, dataset, flags):
    transformer = parse_flags(script, f"--dataset {dataset} --small {flags}")
    resnet = parse_flags(script, f"--dataset {dataset} --small --backbone resnet18 {flags}")
    recipes = common.BASELINES if flags else script.RECIPES
    assert resnet.lr == recipes[f"small resnet {resnet.task}"]["lr"]
    assert resnet.lr > transformer.lr


@pytest.mark.parametrize("variant", VARIANT_FLAGS)
@pytest.mark.parametrize("dataset", [*common.SOURCES, "mine", "classes"])
def test_supervised_has_the_same_settings_in_every_script(dataset, variant, dataset_directory):
    create_classification_directory(Path("classes"))
    configs = [parse_flags(script, f"--supervised --dataset {dataset} {variant}") for script in SCRIPTS]
    names = [setting.name for setting in dataclasses.fields(BaseSettings)]
    *consistency_settings, dual_settings = [{name: getattr(config, name) for name in names} for config in configs]
    assert consistency_settings == [consistency_settings[0]] * 3

    if dataset == "cifar10" and not variant:  # each script keeps its own network
        assert consistency_settings[0]["backbone"] == "convnet13" != dual_settings["backbone"]
    else:
        assert dual_settings == consistency_settings[0]
        assert configs[-1].optimizer == "adamw"


@parametrize_tasks
def test_supervised_trains_the_same_weights_in_every_script(dataset):
    runs = [train_script(script, dataset, "--supervised") for script in SCRIPTS]
    for run in runs[1:]:
        assert_same_checkpoint(run.directory, runs[0].directory)


@pytest.mark.parametrize("script", [pi_model, temporal_ensembling, mean_teacher])
def test_supervised_on_cifar10_keeps_the_papers_schedule(script, monkeypatch):
    monkeypatch.setitem(common.SOURCES, "cifar10", common.SOURCES["shapes-cls"])
    flags = "--supervised --labeled 12 --backbone convnet13 --crop 16 --batch-size 2 --epochs 1 --steps-per-epoch 4"
    rates = []
    with mock.patch.object(common, "step_optimizer", lambda optimizer, loss, lr, scaler: rates.append(float(lr))):
        run = train_script(script, "cifar10", flags, "--lr 1 --ramp-up 0.5 --ramp-down 0.5")

    # exp(−5), exp(−5/4), 1 and exp(−12.5/4), with β₁ = 0.5 + 0.4 · exp(−12.5/4) in the last step.
    assert rates == pytest.approx([0.006738, 0.286505, 1, 0.043937], rel=1e-4)
    assert run.optimizer.param_groups[0]["betas"] == (0.52, 0.999)


def test_an_explicit_labeled_of_none_keeps_all_labels():
    assert len(common.load_data(dual_teacher.Config(dataset="shapes-seg")).labeled) == 16
    assert not common.load_data(dual_teacher.Config(dataset="shapes-seg", labeled=None)).unlabeled


def test_an_int_for_a_float_setting_trains():
    config = mean_teacher.Config(dataset="shapes-cls", alpha=0, epochs=1, steps_per_epoch=2, precision="fp32")
    assert mean_teacher.train(config)["network"] == "teacher"


def test_the_unet_gets_the_recipe_for_training_from_scratch():
    assert dual_teacher.Config(backbone="unet").lr == common.BASELINES["scratch segmentation"]["lr"]


def test_a_script_without_a_main_guard_trains_with_workers(dataset_directory):
    Path("experiment.py").write_text(
        "from plumbing.data import loading\n"
        "from mean_teacher import Config, train\n"
        "loading.MAX_CACHE_BYTES = 0  # so that the workers decode every batch\n"
        "config = Config(dataset='mine', workers=2, backbone='resnet8', weights='none', crop=32, device='cpu',\n"
        "                epochs=1, steps_per_epoch=3, batch_size=2, out='run')\n"
        "print('labeled:', train(config)['labeled'])\n"
    )
    process = start_python("-W", "error", "experiment.py")
    output, _ = process.communicate()
    assert process.returncode == 0, output
    assert output.count("labeled: 6") == 1
