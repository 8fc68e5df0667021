"""Pretrained weights: torchvision's ImageNet weights, or a state dict in a file."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..config import SCRATCH_BACKBONES
from ..data.downloads import download_file
from ..errors import UsageError

MIRRORED_WEIGHTS = {  # torchvision's V1 weights: the URL and a prefix of the SHA-256
    "resnet18": ("https://huggingface.co/timm/resnet18.tv_in1k/resolve/main/pytorch_model.bin", "19b09237bf0e4694f580"),
    "resnet50": ("https://huggingface.co/timm/resnet50.tv_in1k/resolve/main/pytorch_model.bin", "065b941a162ea3d2ef6b"),
}


def create_torchvision_resnet(name: str) -> Any:
    from torchvision.models import get_model, list_models

    names = list_models(include=["resnet*", "resnext*", "wide_resnet*"])
    if name not in names:
        expected = ", ".join([*SCRATCH_BACKBONES, *names])
        raise UsageError(f"--backbone must be {expected} or a timm vit_* name, not {name}.")
    return get_model(name)


def download_imagenet_weights(name: str) -> Path:
    from torchvision.models import get_model_weights

    url = get_model_weights(name)["IMAGENET1K_V1"].url
    url, checksum = MIRRORED_WEIGHTS.get(name, (url, url.rpartition("-")[2].removesuffix(".pth")))
    return download_file([url], Path(torch.hub.get_dir(), "checkpoints", f"{name}.pt"), "sha256", checksum)


def freeze_blocks(backbone: Any, fraction: float) -> None:
    """Freeze the stem and that fraction of the blocks, from the first."""
    frozen_count = round(fraction * len(backbone.blocks))
    if frozen_count:
        backbone.requires_grad_(False)
        for block in backbone.blocks[frozen_count:]:
            block.requires_grad_(True)


def flatten_state(state: dict[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Join the keys of nested dicts with dots."""
    flattened: dict[str, Any] = {}
    for key, value in state.items():
        flattened |= flatten_state(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flattened


def extract_backbone_weights(state: dict[str, Any], backbone: nn.Module) -> dict[str, Any]:
    """Remove the wrappers and key prefixes that training code adds, and the classifier. Prefer a teacher."""
    for wrapper in ("state_dict", "model", "model_state_dict"):
        if isinstance(state.get(wrapper), dict):
            state = state[wrapper]
    state = flatten_state(state)

    expected = backbone.state_dict()
    first_key = next(iter(expected))
    prefixes = [key.removesuffix(first_key) for key in state if f".{key}".endswith(f".{first_key}")]
    prefix = min(prefixes, key=lambda prefix: ("teacher" not in prefix, len(prefix)), default="")
    if prefix:
        print(f"Using the weights under {prefix.removesuffix('.')}")
    weights = {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}
    return {key: value for key, value in weights.items() if key in expected or not key.startswith(("fc.", "head."))}


def load_state_dict(module: nn.Module, weights: dict[str, Any], path: Path) -> None:
    """A strict load, with a one-line error that names the file."""
    try:
        module.load_state_dict(weights)
    except RuntimeError as error:
        cause = " ".join(str(error).split())[:200]
        raise UsageError(f"{path} does not match this network: {cause}... Check --backbone and --stem.") from None
