"""Dual Teacher."""

import itertools
import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import common
import dual_teacher
from common import IGNORE
from plumbing.training.cuda_graph import GraphedStep

from .helpers import flatten_parameters, parametrize_tasks, raises_usage_error, record_calls, train_script

ONE_STEP = "--epochs 1 --steps-per-epoch 1"


def record_parameter_history(*flags):
    """For each step of a run: the student's parameters after it, and a list of each teacher's."""
    student_history = []
    teacher_history = []
    log_step = common.Run.log_step

    def record_and_log(run, values):
        student_history.append(flatten_parameters(run.state["student"]))
        teacher_history.append([flatten_parameters(teacher) for teacher in run.state["teachers"]])
        log_step(run, values)

    with mock.patch.object(common.Run, "log_step", record_and_log):
        train_script(dual_teacher, "shapes-seg", "--lr 0.01 --eval-every 9", *flags)
    return student_history, teacher_history


@pytest.mark.parametrize("teacher_count", [2, 3])
def test_inactive_teachers_are_not_updated(teacher_count):
    _, teacher_history = record_parameter_history(f"--teachers {teacher_count} --epochs 4")
    for step in range(1, 12):
        pairs = zip(teacher_history[step - 1], teacher_history[step], strict=True)
        is_updated = [not torch.equal(before, after) for before, after in pairs]
        assert is_updated == [index == step // 3 % teacher_count for index in range(teacher_count)]


def test_a_reactivated_teacher_continues_its_own_ema():
    student_history, teacher_history = record_parameter_history("--teachers 2 --epochs 3 --alpha 0.7 --ema-warmup 0")
    student = student_history[6]
    teacher = teacher_history[6][0]
    torch.testing.assert_close(teacher, 0.7 * teacher_history[2][0] + 0.3 * student)
    assert (teacher - student).abs().max() > 1e-3


def test_a_teachers_first_updates_give_the_arithmetic_mean_of_the_students():
    student_history, teacher_history = record_parameter_history("--teachers 2 --alpha 0.99 --ema-warmup 0")
    torch.testing.assert_close(teacher_history[5][1], sum(student_history[3:6]) / 3)


def test_only_the_active_teacher_predicts_pseudo_labels():
    with record_calls(common.Network, "forward") as passes, mock.patch.object(common.Run, "finish"):
        run = train_script(dual_teacher, "shapes-cls", "--teachers 2 --epochs 3 --eval-every 9")
    teachers = list(run.state["teachers"])
    indices = [teachers.index(call.self) for call in passes if call.self in teachers and len(call.images) == 4]
    assert indices == [0, 0, 0, 1, 1, 1, 0, 0, 0]


def test_strong_augmentations_alternate_by_epoch():
    with record_calls(GraphedStep, "__call__") as steps:
        train_script(dual_teacher, "shapes-seg", "--epochs 4 --steps-per-epoch 1 --mixes cutmix,classmix")
    expected = [common.create_cutmix_mask, common.create_classmix_mask] * 2
    assert [step.arguments["create_mix_mask"] for step in steps] == expected


@pytest.mark.parametrize("seed", range(3))
def test_the_mix_schedule_uses_the_whole_pool_without_consecutive_repeats(seed):
    schedule = dual_teacher.sample_mix_schedule(dual_teacher.Config(mixes="cutmix,classmix,mixup", seed=seed))
    assert len(set(schedule)) == 3
    assert all(previous is not current for previous, current in itertools.pairwise(schedule))


def test_classmix_is_rejected_for_classification():
    with raises_usage_error("takes cutmix, mixup"):
        train_script(dual_teacher, "shapes-cls", "--mixes classmix")


def test_classmix_selects_half_of_the_predicted_classes_whole():
    torch.manual_seed(0)
    predictions = torch.tensor([1, 4, 5, 8]).repeat(16, 4, 1)
    mask = common.create_classmix_mask(torch.zeros(16, 3, 4, 4), predictions, class_count=9)
    assert (mask == mask[:, :1]).all()
    assert mask[:, 0].sum(1).tolist() == [2] * 16
    assert len(mask[:, 0].unique(dim=0)) > 2


def test_the_cutmix_mask_is_one_box():
    torch.manual_seed(0)
    for box in 1 - common.create_cutmix_mask(torch.zeros(20, 3, 64, 64), None, 2):
        assert box.sum() == box.any(0).sum() * box.any(1).sum()
        assert 0.015 < box.mean() < 0.42


def test_objectmix_never_pastes_the_most_frequent_class():
    torch.manual_seed(0)
    predictions = torch.tensor([3, 3, 3, 1, 2, 4]).repeat(32, 2, 1)
    is_pasted = common.create_objectmix_mask(torch.zeros(32, 3, 2, 6), predictions, class_count=5).amax((0, 1))
    assert is_pasted.tolist() == [0, 0, 0, 1, 1, 1]


def test_images_pseudo_labels_and_padding_share_one_mix_mask():
    flags = "--crop 64 --zoom 1.25 --threshold 0.22 --mixes cutmix,classmix --mix-chance 1 --dice-weight 0"
    with (
        record_calls(common, "create_strong_view") as strong_views,
        record_calls(common.Network, "forward") as passes,
        record_calls(dual_teacher, "compute_unsupervised_loss") as losses,
    ):
        run = train_script(dual_teacher, "shapes-seg", flags)
    assert not losses[0].mix_mask.all()

    previous = [3, 0, 1, 2]
    for strong_view, loss in zip(strong_views, losses, strict=True):
        (student_pass,) = [call for call in passes if call.result is loss.logits]
        is_own = loss.mix_mask.bool()
        images = strong_view.result.where(is_own[:, None], strong_view.result[previous])
        labels = loss.pseudo_labels.where(is_own, loss.pseudo_labels[previous])
        valid = loss.valid.where(is_own, loss.valid[previous]).bool()
        assert not valid.all()
        assert (labels[~valid] == IGNORE).all()
        torch.testing.assert_close(student_pass.images, run.data.normalize(images))
        torch.testing.assert_close(loss.result, F.cross_entropy(loss.logits, labels, reduction="sum") / valid.sum())
        assert loss.result > 0


def test_the_labeled_images_and_their_labels_share_one_cutmix_mask():
    with (
        record_calls(common, "apply_cutmix") as mixes,
        record_calls(common, "create_noisy_input") as inputs,
        record_calls(dual_teacher, "masked_cross_entropy") as losses,
    ):
        train_script(dual_teacher, "shapes-seg", ONE_STEP, "--cutmix 1 --labeled-ratio 1")
    (mix,) = mixes
    is_own = mix.result[1].bool()
    previous = [3, 0, 1, 2]
    torch.testing.assert_close(inputs[0].images, mix.view.images.where(is_own[:, None], mix.view.images[previous]))
    assert torch.equal(losses[0].labels, mix.view.labels.where(is_own, mix.view.labels[previous]))
    assert not torch.equal(losses[0].labels, mix.view.labels)


def test_classification_losses_are_mixed_by_area():
    logits = torch.tensor([[0.8, 0.2], [0.4, 0.6]]).log()
    mask = torch.tensor([[[1.0, 1, 1, 0]], [[1, 1, 1, 1]]])
    loss = dual_teacher.compute_unsupervised_loss(logits, torch.tensor([0, 1]), torch.ones(2), mask)
    assert loss.item() == pytest.approx(-(0.75 * math.log(0.8) + 0.25 * math.log(0.2) + math.log(0.6)) / 2)


def test_mix_chance_is_the_fraction_of_images_that_are_mixed():
    with record_calls(dual_teacher, "compute_unsupervised_loss") as losses:
        train_script(dual_teacher, "shapes-seg", "--mixes cutmix --mix-chance 0.3 --batch-size 40 --crop 16")
    is_mixed = torch.cat([~loss.mix_mask.flatten(1).all(1) for loss in losses])
    assert 0.2 < is_mixed.float().mean() < 0.4


def test_low_confidence_and_padded_pixels_get_no_pseudo_label():
    probabilities = torch.tensor([[0.04, 0.96], [0.06, 0.94], [0.99, 0.01]])
    predictions, pseudo_labels = dual_teacher.threshold_predictions(probabilities, torch.tensor([1, 1, 0]), 0.95)
    assert predictions.tolist() == [1, 1, 0]
    assert pseudo_labels.tolist() == [1, IGNORE, IGNORE]


@parametrize_tasks
def test_the_submodel_and_the_teacher_get_the_same_weak_view(dataset):
    with (
        record_calls(common.Network, "forward") as passes,
        record_calls(dual_teacher, "masked_cross_entropy") as losses,
    ):
        run = train_script(dual_teacher, dataset, ONE_STEP, "--drop-rate 0.4 --threshold 0")
    (teacher_pass,) = [call for call in passes if call.self is run.state["teachers"][0] and len(call.images) == 4]
    (student_pass,) = [call for call in passes if call.drop_rates is not None]

    assert torch.equal(student_pass.images, teacher_pass.images)
    torch.testing.assert_close(student_pass.drop_rates, torch.tensor([[0, 0.2, 0.4]] * 4))

    (loss,) = [call for call in losses if torch.equal(call.logits, student_pass.result)]
    assert torch.equal(loss.labels[loss.mask > 0], teacher_pass.result.argmax(1)[loss.mask > 0])


def test_the_supervised_loss_does_not_depend_on_the_unlabeled_images():
    """It would if batch norm pooled the labeled view with an unlabeled one."""
    runs = [train_script(dual_teacher, "shapes-seg", ONE_STEP, f"--threshold 0 --pool {size}") for size in (4, 40)]
    first, second = (run.history.rows[0] for run in runs)
    assert first["supervised"] == second["supervised"]
    assert first["consistency"] != second["consistency"]


@pytest.mark.parametrize(("ramp_up", "expected_rampups"), [(0, [1] * 6), (0.5, [0, 1 / 9, 4 / 9, 1, 1, 1])])
def test_the_losses_are_weighted_as_in_the_paper(ramp_up, expected_rampups):
    flags = f"--unsupervised-weight 3 --consistency-weight 0.5 --ramp-up {ramp_up} --threshold 0"
    with record_calls(common, "step_optimizer") as steps, record_calls(common.Run, "log_step") as logs:
        train_script(dual_teacher, "shapes-seg", flags)
    for step, log, rampup in zip(steps, logs, expected_rampups, strict=True):
        terms = log.values
        unlabeled_loss = 3 * terms["unsupervised"] + 0.5 * terms["consistency"]
        torch.testing.assert_close(step.loss, terms["supervised"] + rampup * unlabeled_loss)
        assert min(terms.values()) > 0


def test_ema_warmup_limits_the_decay_in_early_steps():
    config = dual_teacher.Config(alpha=0.99, ema_warmup=50)
    decays = [dual_teacher.get_ema_decay(config, step, update_count=step) for step in (49, 449, 9999)]
    assert decays == pytest.approx([0.5, 0.9, 0.99])


def test_both_teachers_are_evaluated():
    with record_calls(common.Data, "evaluate") as calls:
        run = train_script(dual_teacher, "shapes-seg", "--teachers 2 --eval-every 2")
    scores = {call.network: call.result.compute_summary()["miou"] for call in calls}
    row = run.history.rows[-1]
    assert [row["resting_miou"], row["teacher_miou"]] == [scores[teacher] for teacher in run.state["teachers"]]


def test_no_gradient_reaches_a_teacher():
    """Pseudo-labels are not differentiable, so this adds a loss on the teacher's logits that would be."""
    step_optimizer = common.step_optimizer

    def step_with_teacher_loss(optimizer, loss, lr, scaler):
        (teacher_pass,) = [call for call in passes if not call.self.training]
        step_optimizer(optimizer, loss + teacher_pass.result.square().mean(), lr, scaler)

    with (
        record_calls(common.Network, "forward") as passes,
        mock.patch.object(common, "step_optimizer", step_with_teacher_loss),
    ):
        run = train_script(dual_teacher, "shapes-seg", ONE_STEP)
    teacher_parameters = set(run.state["teachers"].parameters())
    assert all(parameter.grad is None for parameter in teacher_parameters)
    assert all(teacher_parameters.isdisjoint(group["params"]) for group in run.optimizer.param_groups)


def test_the_ema_includes_batch_norm_statistics():
    state = train_script(dual_teacher, "shapes-seg", "--teachers 2 --alpha 0").state
    student_norm = state["student"].backbone.net.bn1
    teacher_norm = state["teachers"][1].backbone.net.bn1
    assert not teacher_norm.training
    assert student_norm.running_mean.abs().sum() > 0
    torch.testing.assert_close(teacher_norm.running_mean, student_norm.running_mean)


def test_the_unlabeled_losses_are_zero_without_a_confident_pixel():
    row = train_script(dual_teacher, "shapes-seg", "--threshold 1 --lr 0.001 --dice-weight 0").history.rows[0]
    assert row["unsupervised"] == row["consistency"] == row["confident"] == 0


def test_the_learning_rate_warms_up_then_decays():
    config = dual_teacher.Config(lr=2.0)
    rates = [common.get_polynomial_lr(config, progress) for progress in (0, 0.01, 0.5)]
    assert rates == pytest.approx([0.2, 1.98199, 1.07177], abs=1e-5)


@pytest.mark.parametrize(("flag", "expected_count"), [("--clean-statistics", 2), ("--no-clean-statistics", 3)])
def test_clean_statistics_skips_the_strong_pass(flag, expected_count):
    run = train_script(dual_teacher, "shapes-seg", "--epochs 1 --steps-per-epoch 1", flag)
    layer = run.state["student"].backbone.net.bn1
    assert layer.num_batches_tracked == expected_count and layer.track_running_stats
