"""The Pi model, Temporal Ensembling and Mean Teacher."""

import copy
import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import common
import mean_teacher
import pi_model
import temporal_ensembling
from common import IGNORE
from plumbing.training.cuda_graph import GraphedStep

from .helpers import flatten_parameters, load_data, parametrize_tasks, record_calls, train_script

ONE_STEP = "--epochs 1 --steps-per-epoch 1"
parametrize_consistency_scripts = pytest.mark.parametrize(
    "script", [pi_model, temporal_ensembling, mean_teacher], ids=lambda script: script.__name__
)
parametrize_two_pass_scripts = pytest.mark.parametrize(
    "script", [pi_model, mean_teacher], ids=lambda script: script.__name__
)


@parametrize_consistency_scripts
def test_rampup_and_rampdown_values(script):
    rampups = [script.get_rampup_weight(progress, 0.4) for progress in (0, 0.2, 0.4, 0.9)]
    rampdowns = [script.get_rampdown_weight(progress, 0.2) for progress in (0, 0.8, 0.9, 1)]
    assert rampups == pytest.approx([0.0067379, 0.2865048, 1, 1], abs=1e-6)
    assert rampdowns == pytest.approx([1, 1, 0.0439369, 3.7e-6], abs=1e-6)
    assert script.get_rampup_weight(0, 0) == script.get_rampdown_weight(0.999, 0) == 1


@parametrize_consistency_scripts
def test_cross_entropy_is_divided_by_the_batch_size_without_padding(script):
    logits = torch.tensor([[0.25, 0.75]] * 5).log()
    labels = torch.tensor([0, 1, IGNORE, IGNORE, IGNORE])
    loss = script.compute_supervised_loss(logits, labels, torch.tensor([1, 1, 1, 1, 0]))
    assert loss.item() == pytest.approx(-(math.log(0.25) + math.log(0.75)) / 4)
    assert script.compute_supervised_loss(logits[2:], labels[2:], torch.zeros(3)) == 0


@parametrize_consistency_scripts
def test_consistency_is_averaged_over_images_and_classes(script):
    predictions = torch.tensor([[1, 0, 0], [0.5, 0.5, 0], [1, 0, 0]])
    targets = torch.tensor([[0.5, 0.5, 0], [0.5, 0.5, 0], [0, 1, 0]])
    loss = script.compute_consistency_loss(predictions, targets, torch.tensor([1, 1, 0]))
    assert loss.item() == pytest.approx(0.5 / 6)


@parametrize_consistency_scripts
def test_the_schedule_scales_the_learning_rate_the_consistency_weight_and_beta1(script):
    flags = "--labeled 8 --labeled-ratio 0 --pool 0 --weight 100 --no-sum-classes --lr 0.003 --steps-per-epoch 2"
    with record_calls(GraphedStep, "__call__") as steps:
        run = train_script(script, "shapes-cls", flags, "--ramp-up 0.5 --ramp-down 0.5")
    rates = [step.arguments["lr"] for step in steps]
    weights = [step.arguments["weight"] for step in steps]
    assert rates == pytest.approx([0.003 * ramp for ramp in (0.0067379, 0.2865048, 1, 0.0439369)], rel=1e-4)
    assert weights == pytest.approx([100 * 8 / 80 * ramp for ramp in (0.0067379, 0.2865048, 1, 1)], rel=1e-4)
    assert run.optimizer.param_groups[0]["betas"] == (0.52, 0.999)


@parametrize_consistency_scripts
def test_weight_ramp_up_changes_the_consistency_weight_but_not_the_learning_rate(script):
    flags = "--weight 2 --no-sum-classes --labeled-ratio 1 --lr 0.003 --steps-per-epoch 2"
    with record_calls(GraphedStep, "__call__") as steps:
        train_script(script, "shapes-cls", flags, "--ramp-up 0.25 --ramp-down 0 --weight-ramp-up 1")
    rates = [step.arguments["lr"] for step in steps]
    weights = [step.arguments["weight"] for step in steps]
    assert rates == pytest.approx([0.003 * ramp for ramp in (0.0067379, 1, 1, 1)], rel=1e-4)
    assert weights == pytest.approx([0.0067379, 0.0600547, 0.2865048, 0.7316156], rel=1e-4)


@parametrize_consistency_scripts
def test_sum_classes_multiplies_the_consistency_weight_by_the_class_count(script):
    with record_calls(GraphedStep, "__call__") as steps:
        train_script(script, "shapes-seg", ONE_STEP, "--weight 3 --sum-classes --ramp-up 0 --labeled-ratio 1")
    assert steps[0].arguments["weight"] == 3 * 0.5 * 5  # half of a batch is labeled, and there are five classes


@parametrize_consistency_scripts
@parametrize_tasks
def test_the_consistency_loss_is_positive_and_changes_the_parameters(script, dataset):
    flags = "--labeled 12 --labeled-ratio 1 --lr 0.005 --steps-per-epoch 6"
    enabled, disabled = (train_script(script, dataset, flags, f"--weight {weight}") for weight in (10, 0))
    assert enabled.history.rows[-1]["consistency"] > 0
    difference = flatten_parameters(enabled.state["student"]) - flatten_parameters(disabled.state["student"])
    assert difference.abs().max() > 1e-4


def test_the_pi_model_has_gradients_through_every_pass_and_compares_all_pairs():
    with (
        record_calls(pi_model, "compute_consistency_loss") as pairs,
        record_calls(pi_model, "compute_stability_loss") as totals,
    ):
        train_script(pi_model, "shapes-cls", ONE_STEP, "--passes 3 --noise 0.15")
    assert len(pairs) == 3
    assert all(pair.predictions.requires_grad and pair.targets.requires_grad for pair in pairs)
    assert not any(torch.equal(pair.predictions, pair.targets) for pair in pairs)
    torch.testing.assert_close(totals[0].result, sum(pair.result for pair in pairs) / 3)


@parametrize_two_pass_scripts
def test_the_passes_share_the_weak_view_but_not_the_noise(script):
    with record_calls(common, "create_noisy_input") as inputs:
        train_script(script, "shapes-cls", ONE_STEP, "--noise 0.15")
    first, second = inputs
    assert first.images is second.images
    assert not torch.equal(first.result, second.result)


# Mean Teacher


def test_no_gradient_reaches_the_mean_teacher():
    run = train_script(mean_teacher, "shapes-cls")
    assert all(parameter.grad is None for parameter in run.state["teacher"].parameters())


def test_the_teacher_is_an_ema_with_one_decay_during_the_rampup_and_another_after():
    student_history = []
    teacher_history = []
    log_step = common.Run.log_step

    def record_and_log(run, values):
        student_history.append(flatten_parameters(run.state["student"]))
        teacher_history.append(flatten_parameters(run.state["teacher"]))
        log_step(run, values)

    flags = "--alpha-early 0.1 --alpha 0.3 --ramp-up 0.5 --lr 0.005 --steps-per-epoch 6"
    with mock.patch.object(common.Run, "log_step", record_and_log):
        run = train_script(mean_teacher, "shapes-cls", flags)
    for step in range(1, 12):
        decay = 0.1 if step < 6 else 0.3
        expected = decay * teacher_history[step - 1] + (1 - decay) * student_history[step]
        torch.testing.assert_close(teacher_history[step], expected)
    assert run.reported == "teacher"
    assert {"student_error", "teacher_error"} <= run.history.rows[-1].keys()


def test_the_ema_decay_is_the_papers_unless_the_run_is_short():
    decays = [mean_teacher.get_ema_decay(mean_teacher.Config(), 0.1, total_steps) for total_steps in (150_000, 2450)]
    assert decays == pytest.approx([0.999, 0.98])


def test_the_teachers_batch_norm_statistics_match_its_own_parameters():
    flags = "--alpha-early 1 --alpha 1 --steps-per-epoch 30 --batch-size 32 --lr 0.1 --ramp-up 0 --ramp-down 0"
    run = train_script(mean_teacher, "shapes-cls", flags, "--labeled-ratio 0")
    teacher = run.state["teacher"]

    # With momentum 1, one pass over all images gives the true statistics for the teacher's parameters.
    reference = copy.deepcopy(teacher)
    reference_norm = reference.backbone.net.layer3[0].bn1
    reference_norm.momentum = 1
    reference(common.create_noisy_input(common.to_float_images(run.data.store.get_first(80).images), run.data))

    teacher_error, student_error = (
        (network.backbone.net.layer3[0].bn1.running_mean - reference_norm.running_mean).norm()
        for network in (teacher, run.state["student"])
    )
    assert teacher.training
    assert teacher_error < 0.25 * reference_norm.running_mean.norm()
    assert teacher_error < student_error


# Temporal Ensembling


def test_startup_bias_correction():
    ensemble = torch.zeros(2)
    for prediction in ([1.0, 0], [0.0, 1]):
        ensemble = temporal_ensembling.accumulate_predictions(ensemble, torch.tensor(prediction), 0.6)
    assert ensemble.tolist() == pytest.approx([0.24, 0.4])
    corrected = temporal_ensembling.correct_startup_bias(ensemble, torch.tensor(2), 0.6)
    assert corrected.tolist() == pytest.approx([0.375, 0.625])


def test_ensemble_targets_follow_their_image_through_shuffling():
    flags = "--alpha 0.6 --labeled-ratio 0 --pool 0 --batch-size 20 --epochs 3 --steps-per-epoch 4"
    with (
        record_calls(temporal_ensembling, "compute_consistency_loss") as losses,
        record_calls(GraphedStep, "__call__") as steps,
    ):
        train_script(temporal_ensembling, "shapes-cls", flags)
    batch_indices = [step.batch.indices.tolist() for step in steps]
    assert len(batch_indices) == 12
    assert batch_indices[0] != batch_indices[4]

    predictions_by_image = {}
    for indices, loss in zip(batch_indices, losses, strict=True):
        for row, index in enumerate(indices):
            earlier = predictions_by_image.setdefault(index, [])
            assert loss.valid[row] == bool(earlier)
            if earlier:
                expected = earlier[0] if len(earlier) == 1 else 0.375 * earlier[0] + 0.625 * earlier[1]
                torch.testing.assert_close(loss.targets[row], expected, atol=2e-3, rtol=0)
            earlier.append(loss.predictions[row].detach())


@pytest.mark.parametrize("max_angle", [0, 180])
def test_ensemble_targets_follow_their_pixels_through_the_weak_view(max_angle):
    """Write one view's labels to the ensemble. Where a second view overlaps it, that must read its own labels."""
    torch.manual_seed(0)
    data = load_data("shapes-seg", f"--labeled 16 --zoom 2 --mirror --rotate {max_angle} --crop 40")
    batch = data.store.get_first(16)
    first = common.create_weak_view(batch, data)
    second = common.create_weak_view(batch, data)
    assert (first.extent[:, 0] * second.extent[:, 0] < 0).any()

    one_hot = F.one_hot(first.labels.clamp(min=0), 5).permute(0, 3, 1, 2).float()
    latest, covered = common.warp_view_to_image(one_hot, first, side=32)
    targets, has_target = temporal_ensembling.get_ensemble_targets(0.4 * latest * covered, covered, second, alpha=0.6)
    is_foreground = (has_target > 0) & (second.labels > 0)
    assert (targets.argmax(1) == second.labels)[is_foreground].float().mean() > 0.88
    assert 0.2 < has_target.sum() / second.valid.sum() < 0.95
    assert not has_target[second.valid == 0].any()


def test_the_ensemble_is_written_only_inside_the_crop():
    state = train_script(temporal_ensembling, "shapes-seg", ONE_STEP, "--alpha 0.6 --zoom 1.25 --cutmix 0").state
    assert 0 < state["counts"].flatten(1).float().mean(1).max() < 1
    torch.testing.assert_close(state["ensemble"].sum(1, keepdim=True), 0.4 * state["counts"], atol=2e-3, rtol=0)


# CutMix

# Every batch has all 12 images, and the crop is larger than they are, so that it has padding.
CUTMIX_FLAGS = "--cutmix 1 --labeled 8 --pool 4 --labeled-ratio 0 --batch-size 12 --epochs 1 --crop 56 --zoom 1.25"


def mix_with_previous(values, mask):
    """Each image's values where `mask` is 1, and the previous image's elsewhere."""
    is_own = mask.bool() if values.dim() == 3 else mask.bool()[:, None]
    return torch.where(is_own, values, torch.cat([values[-1:], values[:-1]]))


@parametrize_consistency_scripts
def test_the_students_images_labels_and_padding_share_one_cutmix_mask(script):
    with (
        record_calls(common, "create_weak_view") as views,
        record_calls(common, "create_cutmix_mask") as masks,
        record_calls(common, "create_noisy_input") as inputs,
        record_calls(common.Network, "forward") as passes,
        record_calls(script, "compute_supervised_loss") as losses,
        record_calls(common, "compute_dice_term") as dice_terms,
    ):
        train_script(script, "shapes-seg", CUTMIX_FLAGS, "--steps-per-epoch 1 --no-clean-targets")
    (mask,) = [call.result for call in masks]
    (loss,) = losses
    view = views[0].result

    torch.testing.assert_close(inputs[0].images, mix_with_previous(view.images, mask))
    assert passes[0].images is inputs[0].result
    assert loss.logits is passes[0].result
    assert torch.equal(loss.labels, mix_with_previous(view.labels, mask))
    assert torch.equal(loss.valid, mix_with_previous(view.valid, mask))
    assert torch.equal(dice_terms[0].labels, loss.labels)
    assert not torch.equal(loss.labels, view.labels)
    assert not torch.equal(loss.valid, view.valid)


@parametrize_two_pass_scripts
def test_targets_are_predicted_on_unmixed_images_and_then_mixed(script):
    with (
        record_calls(common, "create_weak_view") as views,
        record_calls(common, "create_cutmix_mask") as masks,
        record_calls(common, "create_noisy_input") as inputs,
        record_calls(common.Network, "forward") as passes,
        record_calls(script, "compute_consistency_loss") as losses,
    ):
        run = train_script(script, "shapes-seg", CUTMIX_FLAGS, "--steps-per-epoch 1 --no-clean-targets")
    (mask,) = [call.result for call in masks]
    (loss,) = losses
    view = views[0].result
    student_pass, target_pass = passes[:2]

    assert torch.equal(inputs[1].images, view.images)
    assert target_pass.images is inputs[1].result
    assert target_pass.self is run.state["teacher" if script is mean_teacher else "student"]
    torch.testing.assert_close(loss.predictions, student_pass.result.softmax(1))
    torch.testing.assert_close(loss.targets, mix_with_previous(target_pass.result.softmax(1), mask))
    assert torch.equal(loss.valid, mix_with_previous(view.valid, mask))


@parametrize_consistency_scripts
def test_clean_targets_have_no_noise_no_cutmix_and_no_gradient(script):
    with (
        record_calls(common, "create_weak_view") as views,
        record_calls(common.Network, "forward") as passes,
        record_calls(common, "warp_view_to_image") as writes,
        record_calls(script, "compute_consistency_loss") as losses,
    ):
        run = train_script(script, "shapes-seg", CUTMIX_FLAGS, "--steps-per-epoch 1 --noise 0.5 --clean-targets")
    assert torch.equal(passes[1].images, run.data.normalize(views[0].result.images))
    assert not losses[0].targets.requires_grad
    if script is temporal_ensembling:
        assert torch.equal(writes[0].maps, passes[1].result.softmax(1)) and writes[0].mix_mask is None


def test_ensemble_targets_are_read_for_the_unmixed_view_and_then_mixed():
    with (
        record_calls(common, "create_weak_view") as views,
        record_calls(common, "create_cutmix_mask") as masks,
        record_calls(temporal_ensembling, "get_ensemble_targets") as lookups,
        record_calls(temporal_ensembling, "compute_consistency_loss") as losses,
    ):
        train_script(temporal_ensembling, "shapes-seg", CUTMIX_FLAGS, "--steps-per-epoch 2")
    targets, has_target = lookups[1].result
    assert lookups[1].view is views[1].result
    torch.testing.assert_close(losses[1].targets, mix_with_previous(targets, masks[1].result))
    assert torch.equal(losses[1].valid, mix_with_previous(has_target, masks[1].result))
    assert not torch.equal(losses[1].valid, has_target)


@pytest.mark.parametrize("side", [48, 32])
def test_only_an_images_own_pixels_are_written_to_its_ensemble(side):
    """The view is the whole 48 x 48 image, flipped or not. The ensemble's maps have the same side or a smaller one."""

    def create_buffer(data, channel_count):
        return torch.zeros(data.image_count, channel_count, side, side, dtype=torch.float16)

    mask = torch.ones(12, 48, 48)
    mask[:, 12:36, :24] = 0
    flags = "--steps-per-epoch 1 --alpha 0.6 --size 48 --crop 48 --zoom 1 --rotate 0 --mirror --no-clean-targets"
    with (
        mock.patch.object(common, "create_cutmix_mask", return_value=mask),
        mock.patch.object(common, "create_ensemble_buffer", create_buffer),
        record_calls(common, "create_weak_view") as views,
        record_calls(temporal_ensembling, "compute_consistency_loss") as losses,
    ):
        state = train_script(temporal_ensembling, "shapes-seg", CUTMIX_FLAGS, flags).state
    is_flipped = (views[0].result.extent[:, 0] < 0)[:, None, None, None]
    assert 0 < is_flipped.sum() < 12

    counts = F.interpolate(mask[:, None], side, mode="nearest-exact")
    ensemble = 0.4 * counts * F.interpolate(losses[0].predictions.detach(), side, mode="bilinear")
    for name, expected in {"counts": counts, "ensemble": ensemble}.items():
        actual = state[name][views[0].batch.indices].float()
        torch.testing.assert_close(actual, torch.where(is_flipped, expected.flip(3), expected), atol=1e-3, rtol=0)


@parametrize_consistency_scripts
def test_no_mix_labeled_mixes_only_pairs_of_unlabeled_crops(script):
    flags = "--epochs 1 --steps-per-epoch 1 --batch-size 4 --labeled-ratio 0.5 --cutmix 1 --no-mix-labeled"
    with record_calls(common, "apply_cutmix") as calls:
        train_script(script, "shapes-seg", flags)
    mixed, mask = calls[0].result

    # Crops 0 and 1 are labeled, and crop 2 would take its box from crop 1.
    assert (mask == 0).any((1, 2)).tolist() == [False, False, False, True, True, True]
    assert torch.equal(mixed.labels, calls[0].view.labels)
    assert torch.equal(mixed.images[:3], calls[0].view.images[:3])


@parametrize_consistency_scripts
def test_cutmix_does_not_affect_classification(script):
    enabled, disabled = (train_script(script, "shapes-cls", f"--epochs 1 --cutmix {value}") for value in (1, 0))
    assert torch.equal(flatten_parameters(enabled.state["student"]), flatten_parameters(disabled.state["student"]))


@pytest.mark.parametrize("script", [pi_model, temporal_ensembling, mean_teacher])
def test_batch_norm_never_pools_labeled_and_unlabeled_crops(script):
    with record_calls(common.Network, "forward") as passes:
        train_script(script, "shapes-seg", "--epochs 1 --steps-per-epoch 1 --labeled-ratio 0.5")
    batch_sizes = [len(call.images) for call in passes if call.images.shape[2] == 32]  # validation images have 48
    assert batch_sizes == [2, 4, 2, 4]  # for the student, then for the targets
