"""The soft Dice loss that --dice-weight adds to each cross-entropy."""

import pytest
import torch

import common
import dual_teacher
import mean_teacher
import pi_model
import temporal_ensembling
from common import IGNORE

from .helpers import flatten_parameters, record_calls, train_script

CONFIG = dual_teacher.Config(dataset="shapes-seg", dice_weight=2.0)


def create_logits(*foreground_probabilities):
    """[B, 2, 1, 1]: one image of one pixel per probability."""
    foreground = torch.tensor(foreground_probabilities)
    return torch.stack([1 - foreground, foreground], dim=1).log()[:, :, None, None].requires_grad_()


def test_the_dice_term_matches_a_hand_computed_value():
    # Per class, over the whole batch: (2·Σpt + 1) / (Σp² + Σt + 1).
    background_dice = (2 * 0.5 + 1) / (0.25**2 + 0.5**2 + 1 + 1)
    foreground_dice = (2 * 0.75 + 1) / (0.75**2 + 0.5**2 + 1 + 1)
    term = common.compute_dice_term(create_logits(0.75, 0.5), torch.tensor([1, 0]).view(2, 1, 1), CONFIG)
    assert term.item() == pytest.approx(2 * (1 - (background_dice + foreground_dice) / 2), abs=1e-6)


def test_ignored_pixels_change_neither_the_dice_term_nor_its_gradient():
    logits = create_logits(0.75, 0.5, 0.9)
    labels = torch.tensor([1, 0, IGNORE]).view(3, 1, 1)
    term = common.compute_dice_term(logits, labels, CONFIG)
    term.backward()
    torch.testing.assert_close(term, common.compute_dice_term(logits[:2], labels[:2], CONFIG))
    assert logits.grad.flatten(1).any(1).tolist() == [True, True, False]


def test_the_dice_term_and_its_gradient_are_zero_if_all_pixels_are_ignored():
    logits = create_logits(0.75, 0.5)
    term = common.compute_dice_term(logits, torch.full((2, 1, 1), IGNORE), CONFIG)
    term.backward()
    assert term == 0
    assert torch.equal(logits.grad, torch.zeros_like(logits))


def test_classification_has_no_dice_term():
    config = dual_teacher.Config(dataset="shapes-cls", dice_weight=2.0)
    assert common.compute_dice_term(torch.zeros(2, 4), torch.tensor([1, 0]), config) == 0


@pytest.mark.parametrize(
    ("script", "flags"),
    [
        (pi_model, ""),
        (temporal_ensembling, ""),
        (mean_teacher, ""),
        (dual_teacher, "--threshold 0"),
        (dual_teacher, "--supervised"),
    ],
    ids=["pi_model", "temporal_ensembling", "mean_teacher", "dual_teacher", "supervised"],
)
def test_the_dice_term_is_added_to_the_loss_and_changes_the_parameters(script, flags):
    flags += " --epochs 1 --steps-per-epoch 1 --ramp-up 0"
    with record_calls(common, "step_optimizer") as steps:
        disabled = train_script(script, "shapes-seg", flags, "--dice-weight 0")
        with record_calls(common, "compute_dice_term") as terms:
            enabled = train_script(script, "shapes-seg", flags, "--dice-weight 2")
    (term,) = terms  # pseudo-labels get none
    assert term.result > 0.1
    torch.testing.assert_close(steps[1].loss - steps[0].loss, term.result)
    assert not torch.equal(flatten_parameters(enabled.state["student"]), flatten_parameters(disabled.state["student"]))
