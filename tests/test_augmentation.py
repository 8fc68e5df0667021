"""The weak view, noise, the strong view and mixing."""

import math
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchvision.transforms.functional as TF

import common
import dual_teacher
from common import IGNORE

from .helpers import create_classification_directory, load_data, parametrize_tasks, record_calls, train_script

NO_NOISE = "--no-jitter --noise 0 --shift 0 --warp 0 --no-zca"


def patch_sample_uniform(*quantiles):
    """Make each call of `sample_uniform` return the next quantile of its range."""
    remaining = iter(quantiles)

    def get_next_quantile(images, low=0, high=1):
        return torch.full((len(images), 1, 1, 1), low + (high - low) * next(remaining))

    return mock.patch.object(common, "sample_uniform", get_next_quantile)


@pytest.mark.parametrize("max_angle", [0, 180])
@pytest.mark.parametrize("seed", range(4))
def test_the_weak_view_keeps_labels_aligned_with_pixels(seed, max_angle):
    """Each pixel's color and label encode its source coordinates."""
    torch.manual_seed(seed)
    y, x = torch.meshgrid(torch.arange(60), torch.arange(60), indexing="ij")
    images = torch.stack([4 * x, 4 * y, 0 * x + 255], dim=2).byte().expand(8, -1, -1, -1)
    sizes = torch.randint(10, 61, (8, 2))
    batch = common.Batch(images, (100 * y + x).expand(8, -1, -1), sizes, torch.arange(8))
    view = common.create_weak_view(batch, load_data("shapes-seg", f"--zoom 2 --mirror --rotate {max_angle}"))

    valid = view.valid > 0
    assert torch.equal(valid, view.labels != IGNORE)
    assert 0 < valid.float().mean() < 1
    for axis, source in enumerate([view.labels % 100, view.labels // 100]):
        assert (view.images[:, axis] * 255 / 4 - source)[valid].abs().max() <= 0.501
        assert (source < sizes[:, axis, None, None])[valid].all()
    torch.testing.assert_close(view.images[:, 2], view.valid)


def test_the_weak_view_samples_scale_flip_and_angle_over_their_ranges():
    torch.manual_seed(0)
    data = load_data("shapes-seg", "--zoom 2 --mirror --rotate 30 --size 48 --crop 48 --pool 0")
    view = common.create_weak_view(data.store.get_first(80), data)
    assert 0.5 <= view.extent[:, 1].min() < 0.6
    assert 1.5 < view.extent[:, 1].max() <= 2
    assert 25 < (view.extent[:, 0] < 0).sum() < 55
    assert -30 <= view.angle.rad2deg().min() < -25
    assert 25 < view.angle.rad2deg().max() <= 30


def test_a_weak_view_rotated_by_90_degrees_equals_rot90():
    data = load_data("shapes-seg", "--zoom 1 --no-mirror --rotate 90 --size 48 --crop 48")
    batch = data.store.get_first(4)
    with patch_sample_uniform(0.5, 1):
        view = common.create_weak_view(batch, data)
    torch.testing.assert_close(view.images, common.to_float_images(batch.images).rot90(1, (2, 3)))
    assert torch.equal(view.labels, batch.labels.long().rot90(1, (1, 2)))


@parametrize_tasks
def test_no_mirror_disables_flips(dataset):
    crop = 48 if dataset == "shapes-seg" else 32
    data = load_data(dataset, f"--no-mirror --zoom 1 --rotate 0 --weak-shift 0 --crop {crop}")
    batch = data.store.get_first(20)
    torch.testing.assert_close(common.create_weak_view(batch, data).images, common.to_float_images(batch.images))


def test_warp_image_to_view_applies_the_weak_views_geometry():
    torch.manual_seed(0)
    data = load_data("shapes-seg", "--zoom 2 --mirror --rotate 180")
    batch = data.store.get_first(16)
    view = common.create_weak_view(batch, data)
    warped = common.warp_image_to_view(common.to_float_images(batch.images), view)
    torch.testing.assert_close(warped * view.valid[:, None], view.images)


@pytest.mark.parametrize("angle", [0, 0.6, -2.5])
@pytest.mark.parametrize("crop_width", [0.6, -0.6], ids=["unflipped", "flipped"])
def test_warp_view_to_image_inverts_warp_image_to_view(crop_width, angle):
    """Bilinear interpolation is exact for a linear map, except at the crop's border."""
    y, x = torch.meshgrid(torch.arange(64.0), torch.arange(64.0), indexing="ij")
    maps = torch.stack([x, y])[None] / 64
    geometry = dict(center=[0.1, -0.15], extent=[crop_width, 0.4], angle=angle)
    geometry = {name: torch.tensor([value]).float() for name, value in geometry.items()}
    view = common.View(torch.zeros(1, 3, 32, 32), labels=None, valid=None, **geometry)

    restored, covered = common.warp_view_to_image(common.warp_image_to_view(maps, view), view, side=64)
    is_interior = F.avg_pool2d(covered.float(), 3, stride=1, padding=1) == 1
    assert covered.float().mean().item() == pytest.approx(0.6 * 0.4, abs=0.01)
    torch.testing.assert_close(restored * is_interior, maps * is_interior)


def test_a_translation_is_a_crop_of_the_reflection_padded_image():
    torch.manual_seed(0)
    image = torch.rand(3, 8, 8)
    padded = np.pad(image.numpy(), [(0, 0), (2, 2), (2, 2)], "reflect")
    expected = {padded[:, y : y + 8, x : x + 8].tobytes() for y in range(5) for x in range(5)}
    translated = common.random_translate(image.expand(400, -1, -1, -1), 2)
    assert {pixels.tobytes() for pixels in translated.numpy()} == expected


@parametrize_tasks
def test_the_strong_view_is_sampled_per_image_and_stays_in_range(dataset):
    torch.manual_seed(0)
    views = common.create_strong_view(torch.rand(1, 3, 32, 32).expand(16, -1, -1, -1), load_data(dataset))
    assert len(views.unique(dim=0)) > 12
    assert views.min() >= 0
    assert views.max() <= 1.0001


@pytest.mark.parametrize("augment", [common.create_noisy_input, common.create_strong_view])
def test_noise_and_the_strong_view_move_no_pixel_in_segmentation(augment):
    torch.manual_seed(0)
    data = load_data("shapes-seg", "--jitter --noise 0 --shift 2 --warp 1 --cutout 0.4")
    impulse = torch.zeros(16, 3, 32, 32)
    impulse[:, :, 5, 9] = 1
    assert augment(impulse, data).sum(1).flatten(1).argmax(1).tolist() == [5 * 32 + 9] * 16


def test_zca_whitening_gives_identity_covariance():
    torch.manual_seed(0)
    images = torch.rand(2000, 3, 2, 2).cumsum(1) / 3
    normalize = common.Normalize(common.Settings(zca=True, crop=2))
    normalize.fit_zca(images)
    torch.testing.assert_close(normalize(images).flatten(1).T.cov(), torch.eye(12), atol=0.01, rtol=0)


def test_write_rows_keeps_the_first_row_of_a_repeated_index():
    buffer = torch.zeros(3, 1)
    common.write_rows(buffer, torch.tensor([2, 0, 2]), torch.tensor([[1.0], [2], [3]]))
    assert buffer.flatten().tolist() == [2, 0, 1]


@pytest.mark.parametrize(
    ("quantiles", "reference"),
    [
        ((0.7, 0.5, 0.5, 0.5, 0, 1), lambda x: TF.adjust_brightness(x, 1.2)),
        ((0.5, 0.1, 0.5, 0.5, 0, 1), lambda x: TF.adjust_contrast(x, 0.6)),
        ((0.5, 0.5, 0.9, 0.5, 0, 1), lambda x: TF.adjust_saturation(x, 1.4)),
        ((0.5, 0.5, 0.5, 0.5 + 2 / 3, 0, 1), lambda x: x.roll(1, dims=1)),  # a hue shift of 120° maps red to green
        ((1, 1, 1, 1, 0.81, 0.19), lambda x: TF.rgb_to_grayscale(x, 3)),
        ((1, 1, 1, 1, 0.81, 0.21), lambda x: x),
    ],
    ids=["brightness", "contrast", "saturation", "hue", "grayscale", "identity"],
)
def test_color_jitter_matches_torchvision(quantiles, reference):
    images = torch.rand(2, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    with patch_sample_uniform(*quantiles):
        torch.testing.assert_close(common.color_jitter(images), reference(images), atol=1e-3, rtol=0)


def test_gaussian_blur_matches_torchvision():
    images = torch.rand(1, 3, 320, 320, generator=torch.Generator().manual_seed(0))
    with patch_sample_uniform(1):
        blurred = common.gaussian_blur(images)
    torch.testing.assert_close(blurred[..., 4:-4, 4:-4], TF.gaussian_blur(images, 9, 2.0)[..., 4:-4, 4:-4])


def test_random_affine_rotates_by_the_sampled_angle():
    images = torch.rand(1, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    with patch_sample_uniform(0.5 + math.pi / 2, 0.5, 0.5, 0.5, 0.5):
        torch.testing.assert_close(common.random_affine(images, 1), images.rot90(1, (2, 3)))


def apply_noise_to_black_images(flags):
    """The result of `create_noisy_input` on 200 black images, with the normalization undone."""
    torch.manual_seed(0)
    data = load_data("shapes-cls", NO_NOISE, flags)
    inputs = common.create_noisy_input(torch.zeros(200, 3, 32, 32), data)
    return inputs / data.normalize.scale + data.normalize.mean


def test_cutout_fills_at_most_its_area_with_gray():
    images = apply_noise_to_black_images("--cutout 0.2 --no-cutout-bars")
    assert images.round(decimals=3).unique().tolist() == [0, 0.5]
    assert 0.17 < 2 * images.mean((1, 2, 3)).max() < 0.23


def test_cutout_bars_are_elongated_and_have_one_random_intensity():
    images = apply_noise_to_black_images("--cutout 0.2 --cutout-bars")
    intensities = images.amax((1, 2, 3))
    is_erased = images[:, 0] > 1e-6
    torch.testing.assert_close(images, (intensities[:, None, None] * is_erased)[:, None].expand_as(images))
    assert intensities.max() > 0.9
    assert intensities.median() < 0.6
    assert 0.17 < is_erased.float().mean((1, 2)).max() < 0.23
    assert (is_erased.any(1).sum(1) > 5 * is_erased.any(2).sum(1)).any()  # an aspect ratio above 5


def test_the_mixup_weight_of_the_other_image_is_half_the_cube_of_a_uniform_sample():
    with patch_sample_uniform(0.8):
        mask = common.create_mixup_mask(torch.zeros(2, 3, 4, 5), None, 2)
    torch.testing.assert_close(mask, torch.full((2, 4, 5), 1 - 0.512 / 2))


def test_blend_accepts_a_boolean_mask():
    mask = torch.tensor([[[True, False, False, False]]])
    assert common.blend(torch.ones(1, 3, 1, 4), torch.zeros(1, 3, 1, 4), mask)[0, 2].tolist() == [[1, 0, 0, 0]]
    assert common.blend(torch.ones(1), torch.zeros(1), mask).tolist() == [0.25]


def test_mix_batch_blends_floats_and_selects_class_indices():
    mask = torch.tensor([[[1, 0]], [[0.75, 0.25]], [[0, 1]]])
    labels = torch.tensor([[[0, 4]], [[8, 12]], [[16, 20]]])
    blended = [[[0, 20]], [[6, 6]], [[8, 20]]]
    assert common.mix_batch(labels, mask).tolist() == [[[0, 20]], [[8, 4]], [[8, 20]]]
    assert common.mix_batch(labels.float(), mask).tolist() == blended
    assert common.mix_batch(labels.float()[:, None].expand(-1, 3, -1, -1), mask)[:, 2].tolist() == blended
    assert common.mix_batch(labels, None) is labels


@pytest.mark.parametrize("probability", [0.25, 1])
def test_apply_cutmix_takes_pixels_labels_and_padding_from_the_same_image(probability):
    """Every value of an image in the view is that image's index."""
    torch.manual_seed(0)
    indices = torch.arange(400)[:, None, None].expand(-1, 16, 16)
    view = common.View(indices[:, None].expand(-1, 3, -1, -1).float(), indices, indices.float(), None, None, None)
    mixed, mask = common.apply_cutmix(view, load_data("shapes-seg", f"--cutmix {probability}"))

    expected = torch.where(mask == 1, indices, (indices - 1) % 400)
    assert torch.equal(mixed.labels, expected)
    assert torch.equal(mixed.valid, expected.float())
    assert torch.equal(mixed.images, expected[:, None].expand(-1, 3, -1, -1).float())
    assert (mask == 0).flatten(1).any(1).float().mean().item() == pytest.approx(probability, abs=0.06)


@pytest.mark.parametrize(("dataset", "probability"), [("shapes-cls", 1), ("shapes-seg", 0)])
def test_apply_cutmix_is_the_identity_for_classification_or_probability_zero(dataset, probability):
    data = load_data(dataset, f"--cutmix {probability}")
    view = common.create_weak_view(data.store.get_first(4), data)
    mixed, mask = common.apply_cutmix(view, data)
    assert mixed is view
    assert mask is None


@pytest.mark.parametrize("create_view", [common.create_noisy_input, common.create_strong_view])
def test_a_directorys_default_views_keep_the_hue(tmp_path, create_view):
    data = load_data(create_classification_directory(tmp_path / "d"), "--jitter")
    data.normalize = torch.nn.Identity()
    orange = torch.tensor([1.0, 0.6, 0.1])[:, None, None].repeat(200, 1, 16, 16)
    red, green, blue = create_view(orange, data).unbind(1)
    is_colored = red - blue > 0.1  # not erased by Cutout
    assert is_colored.flatten(1).any(1).all()
    assert ((green - blue) / (red - blue))[is_colored].sub(5 / 9).abs().max() < 0.1


def test_only_named_data_sets_are_mirrored_by_default(dataset_directory):
    assert load_data("shapes-seg").config.mirror
    assert not load_data(dataset_directory).config.mirror
    assert load_data(dataset_directory, "--mirror").config.mirror


@pytest.mark.parametrize(
    ("flags", "function"),
    [("--no-jitter", "color_jitter"), ("--warp 0", "random_affine"), ("--cutout 0", "apply_cutout")],
)
def test_a_flag_turns_an_augmentation_off_in_the_strong_view_too(flags, function):
    for run_flags, is_expected in (("", True), (flags, False)):
        with record_calls(common, function) as calls:
            train_script(dual_teacher, "shapes-cls", "--epochs 1", run_flags)
        assert bool(calls) == is_expected
