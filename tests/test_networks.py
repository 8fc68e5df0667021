"""Backbones, heads and initial weights."""

import argparse
import copy
import sys
from functools import partial
from unittest import mock

import pytest
import torch
import torchvision

import common
import dual_teacher
import mean_teacher
from plumbing.models.atrous import AtrousConv2d

from .helpers import (
    create_segmentation_directory,
    flatten_parameters,
    load_data,
    parametrize_scripts,
    parametrize_tasks,
    raises_usage_error,
    train_script,
)

VIT = "vit_small_patch14_dinov2"


def build_network(dataset, *flags, script=mean_teacher):
    data = load_data(dataset, *flags, script=script)
    return common.build_network(data.config, data)


def has_same_parameters(first, second):
    return torch.equal(flatten_parameters(first), flatten_parameters(second))


@pytest.mark.parametrize(("name", "dataset"), [("resnet18", "shapes-cls"), ("resnet50", "shapes-seg")])
def test_a_resnet_matches_torchvisions_given_its_weights(name, dataset):
    dilation = [False, False, dataset == "shapes-seg"]
    reference = torchvision.models.get_model(name, replace_stride_with_dilation=dilation).eval()
    torch.save(reference.state_dict(), "weights.pt")
    network = build_network(dataset, f"--backbone {name} --crop 64 --weights weights.pt").eval()

    images = torch.rand(1, 3, 64, 64)
    expected = torch.nn.Sequential(*list(reference.children())[:-2])(images)
    torch.testing.assert_close(network.backbone(images)[-1], expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("name", ["resnet18", "resnet101"])
def test_deeplab_has_output_stride_16_and_preserves_odd_sizes(name):
    network = build_network("shapes-seg", f"--backbone {name} --weights none").eval()
    assert [features.shape[2] for features in network.backbone(torch.rand(1, 3, 64, 64))] == [16, 4]
    assert network(torch.rand(1, 3, 65, 97)).shape == (1, 5, 65, 97)


def test_convnet13_has_the_papers_parameter_count_and_is_initialized_to_unit_variance():
    data = load_data("shapes-cls", "--backbone convnet13 --dropout 0 --labeled 12", script=mean_teacher)
    network = common.build_network(data.config, data)
    assert len(flatten_parameters(network)) == pytest.approx(3.12e6, rel=0.002)
    logits = network(data.normalize(common.to_float_images(data.store.get_first(12).images)))
    torch.testing.assert_close(logits.std(0), torch.ones(4), atol=1e-3, rtol=0)
    torch.testing.assert_close(logits.mean(0), torch.zeros(4), atol=1e-3, rtol=0)


@pytest.mark.parametrize(("stem", "expected_sides"), [("small", [64, 32, 16, 8]), ("imagenet", [32, 16, 8, 4])])
def test_the_unets_stem_sets_its_finest_resolution(stem, expected_sides):
    network = build_network("shapes-seg", f"--backbone unet --stem {stem}").eval()
    features = network.backbone(torch.rand(1, 3, 64, 64))
    assert [maps.shape[2] for maps in features] == expected_sides
    assert network.head(*features).shape[2] == expected_sides[0]


@pytest.mark.parametrize("stem", ["small", "imagenet"])
def test_the_unet_preserves_odd_sizes(stem):
    network = build_network("shapes-seg", f"--backbone unet --stem {stem}").eval()
    for size in [(65, 97), (33, 18), (9, 5), (1, 1)]:
        assert network(torch.rand(1, 3, *size)).shape == (1, 5, *size)


def test_the_unets_decoder_reads_every_skip_connection():
    network = build_network("shapes-seg", "--backbone unet").eval()
    features = [maps.detach().requires_grad_() for maps in network.backbone(torch.rand(1, 3, 32, 32))]
    gradients = torch.autograd.grad(network.head(*features).sum(), features)
    assert all(gradient.any() for gradient in gradients)


@pytest.mark.parametrize("block_index", range(4))
def test_stochastic_depth_skips_or_rescales_a_unet_block(block_index):
    """At a drop rate of 0.5, a block's branch is multiplied by 0 or 2. Scaling its batch norm has the same effect."""
    network = build_network("shapes-seg", "--backbone unet").eval()
    image = torch.rand(1, 3, 32, 32)
    drop_rates = torch.zeros(16, network.block_count)
    drop_rates[:, block_index] = 0.5
    logits = network(image.expand(16, -1, -1, -1), drop_rates)

    match_counts = []
    for scale in (0, 1, 2):
        torch.nn.init.constant_(network.backbone.blocks[block_index][1].weight, scale)
        match_counts.append(int(((logits - network(image)).abs().amax((1, 2, 3)) < 1e-6).sum()))
    skipped_count, unchanged_count, rescaled_count = match_counts
    assert (skipped_count + rescaled_count, unchanged_count) == (16, 0)
    assert 0 < skipped_count < 16


@pytest.mark.parametrize(("dataset", "backbone"), [("shapes-cls", "resnet8"), ("shapes-seg", "unet")])
def test_stochastic_depth_changes_only_images_with_a_nonzero_drop_rate(dataset, backbone):
    network = build_network(dataset, f"--backbone {backbone}").eval()
    images = torch.rand(2, 3, 32, 32)
    full_logits = network(images)
    submodel_logits = network(images, torch.tensor([[0.0], [0.5]]).expand(-1, network.block_count))
    assert torch.equal(full_logits[0], submodel_logits[0])
    assert not torch.allclose(full_logits[1], submodel_logits[1])


@parametrize_scripts
def test_the_unet_trains_in_every_script(script):
    flags = "--backbone unet --crop 33 --epochs 1 --weight-decay 0"
    initial = build_network("shapes-seg", flags, script=script)
    trained = train_script(script, "shapes-seg", flags).state["student"]
    for before, after in zip(initial.parameters(), trained.parameters(), strict=True):
        assert not torch.equal(before, after)


def test_the_unet_is_rejected_for_classification():
    with raises_usage_error("unet is for segmentation"):
        build_network("shapes-cls", "--backbone unet")


@pytest.fixture
def tiny_transformers(monkeypatch):
    timm = pytest.importorskip("timm")
    monkeypatch.setattr(timm, "create_model", partial(timm.create_model, depth=4, embed_dim=48, num_heads=2))


@parametrize_scripts
@parametrize_tasks
@pytest.mark.usefixtures("tiny_transformers")
def test_the_transformer_trains_in_every_script(script, dataset):
    run = train_script(script, dataset, f"--backbone {VIT} --weights none --frozen 0")
    recipe = script.RECIPES[f"transformer {run.config.task}"]
    assert (run.config.lr, run.config.head_lr) == (recipe["lr"], recipe["head_lr"])
    assert run.optimizer.state[run.state["student"].backbone.net.blocks[0].attn.qkv.weight]["exp_avg"].any()


@pytest.mark.parametrize(
    "name",
    [
        "vit_small_patch16_dinov3",
        "vit_small_patch16_rope_mixed_224",
        "vit_pe_core_tiny_patch16_384",
        "vit_base_patch16_xp_224",
        "vit_small_patch16_18x2_224",
    ],
)
@pytest.mark.usefixtures("tiny_transformers")
def test_other_transformer_families_train_with_frozen_blocks(name):
    initial = build_network("shapes-seg", f"--backbone {name} --weights none").backbone
    torch.save(initial.net.state_dict(), "weights.pt")
    run = train_script(dual_teacher, "shapes-seg", f"--backbone {name} --weights weights.pt --frozen 0.5 --epochs 1")
    trained = run.state["student"].backbone
    assert list(map(has_same_parameters, initial.blocks, trained.blocks)) == [True, True, False, False]


@pytest.mark.parametrize("name", [VIT, "vit_small_patch16_dinov3"])
@pytest.mark.usefixtures("tiny_transformers")
def test_a_branch_scale_of_zero_skips_a_transformer_block_for_one_image(name):
    backbone = copy.deepcopy(build_network("shapes-seg", f"--backbone {name} --weights none").backbone).eval()
    for parameter in backbone.parameters():
        torch.nn.init.normal_(parameter, std=0.2)  # the initial layer scale makes every block an identity
    images = torch.rand(2, 3, 45, 64)
    scaled = backbone(images, torch.tensor([[1.0, 1, 1, 1], [1, 0, 1, 1]]))[0]
    full = backbone(images)[0]
    for parameter in backbone.blocks[1].parameters():
        torch.nn.init.zeros_(parameter)
    skipped = backbone(images)[0]
    assert not torch.allclose(full[1], skipped[1], atol=1e-3)
    torch.testing.assert_close(scaled, torch.stack([full[0], skipped[1]]))


def test_without_timm_the_error_has_the_install_command():
    with mock.patch.dict(sys.modules, timm=None), raises_usage_error("pip install timm"):
        build_network("shapes-seg", f"--backbone {VIT}")


def test_a_run_can_be_initialized_from_one_with_other_classes(tmp_path, capsys):
    pretrained = train_script(dual_teacher, "shapes-seg", "--out first").state["student"]
    same_classes = build_network("shapes-seg", "--weights first")
    other_classes = build_network(create_segmentation_directory(tmp_path / "dataset"), "--weights first")
    assert has_same_parameters(same_classes, pretrained)
    assert has_same_parameters(other_classes.head, pretrained.head)
    assert other_classes.last.out_channels == 3
    assert "Loaded all but the last layer" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"conv1.weight": torch.zeros(1)}, "does not match this network"),
        ({"x": common.Example("a", None)}, "not a PyTorch weights file"),
        ({"student": {}}, "does not match this network"),
        ({"format": 99}, "Update the code"),
    ],
)
def test_invalid_weights_are_rejected(content, message):
    torch.save(content, "weights.pt")
    with raises_usage_error(message):
        build_network("shapes-seg", "--weights weights.pt")


@pytest.mark.parametrize(
    "wrap_weights",
    [
        lambda weights: {f"module.{name}": value for name, value in weights.items()},
        lambda weights: {"epoch": 3, "state_dict": weights},
        lambda weights: {"model": {f"module.backbone.{name}": value for name, value in weights.items()} | {"a.b": 1}},
    ],
    ids=["prefixed", "nested", "nested and prefixed"],
)
def test_wrapped_weights_are_loaded(wrap_weights):
    pretrained = build_network("shapes-seg", "--seed 5").backbone.net
    torch.save(wrap_weights(pretrained.state_dict()), "weights.pt")
    assert has_same_parameters(build_network("shapes-seg", "--weights weights.pt").backbone, pretrained)


@pytest.mark.parametrize("prefix", ["", "backbone.", "module.backbone."])
def test_the_teacher_is_loaded_from_a_checkpoint_that_also_has_a_student(prefix, capsys):
    student = build_network("shapes-seg", "--seed 4").backbone.net
    teacher = build_network("shapes-seg", "--seed 5").backbone.net
    checkpoint = {
        "student": student.state_dict(prefix=prefix),
        "teacher": teacher.state_dict(prefix=prefix) | {"head.weight": torch.zeros(1)},
        "epoch": 3,
        "args": argparse.Namespace(lr=0.1),
    }
    torch.save(checkpoint, "weights.pt")
    assert has_same_parameters(build_network("shapes-seg", "--weights weights.pt").backbone, teacher)
    assert "Using the weights under teacher" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["resnet34", "resnext50_32x4d"])
def test_any_torchvision_resnet_is_available_by_name(name):
    network = build_network("shapes-seg", f"--backbone {name} --weights none").eval()
    assert network.block_count == 16
    assert network(torch.rand(1, 3, 32, 32)).shape == (1, 5, 32, 32)


def test_the_error_for_an_unknown_backbone_lists_the_known_ones():
    with raises_usage_error("resnet152.*not vgg16"):
        build_network("shapes-seg", "--backbone vgg16")


@pytest.mark.parametrize(("name", "expected"), [("vit_base_patch16_224", [0.5] * 3), (VIT, [0.485, 0.456, 0.406])])
def test_a_transformer_gets_the_normalization_of_its_pretraining(name, expected):
    pytest.importorskip("timm")
    assert load_data("shapes-cls", f"--backbone {name}").normalize.mean.flatten().tolist() == pytest.approx(expected)


@pytest.mark.parametrize(
    "name", ["vit_nothing", "vit_small_patch14_dinov2.nothing", "vit_relpos_small_patch16_224", "vit_tiny_r_s16_p8_224"]
)
def test_an_unsupported_transformer_is_rejected(name):
    pytest.importorskip("timm")
    with raises_usage_error(name):
        build_network("shapes-cls", f"--backbone {name} --weights none")


def test_frozen_blocks_keep_their_initial_weights():
    initial = build_network("shapes-seg", "--seed 5").backbone.net
    torch.save(initial.state_dict(), "weights.pt")
    run = train_script(dual_teacher, "shapes-seg", "--weights weights.pt --frozen 0.67")
    trained = run.state["student"].backbone.net
    names = ["conv1", "layer1", "layer2", "layer3"]
    assert [has_same_parameters(initial[name], trained[name]) for name in names] == [True, True, True, False]


@parametrize_scripts
def test_head_lr_multiplies_the_learning_rate_of_the_layers_after_the_backbone(script):
    """Adam's first step changes each parameter by the learning rate."""
    flags = "--epochs 1 --steps-per-epoch 1 --head-lr 7 --lr 0.1 --weight-decay 0"
    if script is dual_teacher:
        flags += " --optimizer adamw"
    initial = build_network("shapes-seg", flags, script=script)
    trained = train_script(script, "shapes-seg", flags).state["student"]
    backbone_step, head_step, last_step = (
        (flatten_parameters(trained.get_submodule(name)) - flatten_parameters(initial.get_submodule(name))).abs().max()
        for name in ("backbone", "head", "last")
    )
    assert [float(head_step / backbone_step), float(last_step / backbone_step)] == pytest.approx([7, 7], rel=0.01)


def test_a_run_given_as_weights_provides_its_whitening():
    first = train_script(mean_teacher, "shapes-cls", "--zca --crop 16 --out first")
    argv = ["--dataset", "shapes-cls", "--weights", "first", "--pool", "9", "--device", "cpu", "--precision", "fp32"]
    config = common.read_flags(dual_teacher.Config, dual_teacher.RECIPES, argv)
    data = common.load_data(config)
    metrics = data.evaluate(common.build_network(config, data))
    assert torch.equal(data.normalize.scale, first.data.normalize.scale)
    assert metrics.compute_summary()["error"] == first.result["score"]
    with raises_usage_error("was trained with zca True"):
        build_network("shapes-cls", "--weights first --no-zca")


def test_a_run_given_as_weights_provides_its_backbone():
    train_script(
        mean_teacher, "shapes-cls", "--backbone convnet13 --epochs 1 --steps-per-epoch 1 --crop 16 --out first"
    )
    argv = ["--dataset", "cifar10", "--weights", "first"]
    assert common.read_flags(dual_teacher.Config, dual_teacher.RECIPES, argv).backbone == "convnet13"


@pytest.mark.parametrize("size", [(4, 5), (6, 7), (11, 3), (12, 12)])
def test_the_atrous_convolution_equals_pytorchs_in_its_output_and_gradients(size):
    torch.manual_seed(0)
    layer = AtrousConv2d(3, 5, 3, padding=6, dilation=6, bias=False).to(memory_format=torch.channels_last)
    x = torch.randn(2, 3, *size, requires_grad=True)
    output_gradient = torch.randn(2, 5, *size)
    outputs = layer(x), torch.nn.Conv2d.forward(layer, x)
    actual, expected = ([y, *torch.autograd.grad(y, [x, layer.weight], output_gradient)] for y in outputs)
    torch.testing.assert_close(actual, expected)
