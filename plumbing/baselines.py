"""The labels-only recipe for each kind of data: what --supervised runs in every script, and what their recipes extend.

CIFAR-10 has none. There a script's baseline is its own recipe on the labeled images alone.
"""

from typing import Any


def create_recipe(**settings: Any) -> dict[str, Any]:
    """Also resets each setting in which the scripts' Configs differ, so that the recipe is the same in all of them."""
    neutral = dict(
        labeled=None, crop=0, size=0, mirror=None,  # inferred from the data
        zca=False, shift=0, noise=0.0, dropout=0.0, labeled_ratio=1.0,
    )  # fmt: skip
    return neutral | settings


BASELINES = {
    # Named data sets.
    "mnist": create_recipe(
        backbone="resnet8w", weights="none", warp=0.8, shift=1, noise=0.3, dropout=0.1,
        epochs=27, steps_per_epoch=150, batch_size=48, labeled_ratio=1 / 6, eval_every=7,
        lr=0.01, head_lr=1.0, weight_decay=0.02,
    ),
    "shapes-cls": create_recipe(
        backbone="resnet8", weights="none", jitter=True, shift=2,
        epochs=20, steps_per_epoch=100, batch_size=32,
        lr=0.005, head_lr=1.0, weight_decay=1e-4,
    ),
    "shapes-seg": create_recipe(
        backbone="unet", weights="none", stem="imagenet", zoom=1.25, jitter=True, cutmix=0.5,
        epochs=50, steps_per_epoch=100, batch_size=8,
        lr=0.03, head_lr=1.0, weight_decay=0.01, dice_weight=1.0,
    ),
    "voc": create_recipe(
        backbone="resnet50", weights="imagenet",
        epochs=80, batch_size=8, lr=4e-5, head_lr=10.0, weight_decay=0.05,
    ),
    "cityscapes": create_recipe(
        backbone="resnet50", weights="imagenet",
        epochs=80, batch_size=4, lr=4e-5, head_lr=10.0, weight_decay=0.05,
    ),
    "ade20k": create_recipe(
        backbone="resnet50", weights="imagenet",
        epochs=80, batch_size=8, lr=4e-5, head_lr=10.0, weight_decay=0.05,
    ),
    # A user's directory.
    "segmentation": create_recipe(
        backbone="resnet50", weights="imagenet",
        epochs=30, batch_size=8, lr=4e-5, head_lr=10.0, weight_decay=0.05, dice_weight=1.0,
    ),
    "classification": create_recipe(
        backbone="resnet18", weights="imagenet", weak_shift=16,
        epochs=30, batch_size=32, lr=1e-4, head_lr=10.0, weight_decay=0.05,
    ),
    # --small: DINOv2-S, of which the last third trains, on few and small images.
    "small segmentation": create_recipe(
        backbone="vit_small_patch14_dinov2", weights="imagenet", frozen=2 / 3, dropout=0.3,
        size=280, crop=112, zoom=1.33,
        epochs=12, steps_per_epoch=100, batch_size=4, eval_every=12,
        lr=8e-6, head_lr=400.0, weight_decay=0.01, dice_weight=1.0,
    ),
    "small classification": create_recipe(
        backbone="vit_small_patch14_dinov2", weights="imagenet", frozen=2 / 3,
        crop=112, weak_shift=16,
        epochs=12, steps_per_epoch=100, batch_size=4, eval_every=12,
        lr=8e-6, head_lr=400.0, weight_decay=0.01,
    ),
    # --small with a ResNet as --backbone.
    "small resnet segmentation": create_recipe(
        backbone="resnet18", weights="imagenet",
        size=280, crop=112, zoom=1.33,
        epochs=12, steps_per_epoch=100, batch_size=4, eval_every=12,
        lr=1e-4, head_lr=10.0, weight_decay=0.05, dice_weight=1.0,
    ),
    "small resnet classification": create_recipe(
        backbone="resnet18", weights="imagenet",
        crop=112, weak_shift=16,
        epochs=12, steps_per_epoch=100, batch_size=8, eval_every=12,
        lr=1e-4, head_lr=10.0, weight_decay=0.05,
    ),
    # --small --weights none.
    "scratch segmentation": create_recipe(
        backbone="unet", weights="none", stem="imagenet",
        size=160, crop=80, zoom=1.25, rotate=90.0, jitter=True, cutmix=0.5,
        epochs=70, steps_per_epoch=100, batch_size=8,
        lr=0.02, head_lr=1.0, weight_decay=0.01, dice_weight=1.0,
    ),
    "scratch classification": create_recipe(
        backbone="resnet8w", weights="none",
        crop=64, weak_shift=4,
        epochs=30, steps_per_epoch=100, batch_size=16,
        lr=0.005, head_lr=1.0, weight_decay=0.02,
    ),
    # A vit_* as --backbone.
    "transformer segmentation": create_recipe(
        weights="imagenet",
        epochs=15, batch_size=8, lr=5e-6, head_lr=40.0, weight_decay=0.01,
    ),
    "transformer classification": create_recipe(
        weights="imagenet", weak_shift=16,
        epochs=30, batch_size=32, lr=5e-6, head_lr=40.0, weight_decay=0.01,
    ),
    "transformer cifar10": create_recipe(
        weights="imagenet", crop=112, weak_shift=14,
        epochs=20, batch_size=64, labeled_ratio=1 / 3, lr=5e-6, head_lr=40.0, weight_decay=0.01,
    ),
}  # fmt: skip
