"""Vision transformers from timm, as backbones."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..config import BaseSettings
from ..errors import UsageError

IMAGENET_MEAN_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def import_timm(model_name: str) -> Any:
    try:
        import timm
    except ImportError:
        raise UsageError(
            f'the backbone {model_name} needs timm. Run: pip install timm (or pip install ".[transformer]")'
        ) from None
    if not timm.is_model(model_name):
        raise UsageError(f"timm has no model called {model_name}. Try vit_small_patch14_dinov2.")
    return timm


def get_mean_std(config: BaseSettings) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """The input normalization that the backbone was pretrained with."""
    if not config.transformer:
        return IMAGENET_MEAN_STD
    try:
        pretrained_cfg = import_timm(config.backbone).get_pretrained_cfg(config.backbone)
    except RuntimeError as error:
        raise UsageError(f"timm does not know {config.backbone} ({error}). Check the name.") from None
    return (pretrained_cfg.mean, pretrained_cfg.std) if pretrained_cfg else IMAGENET_MEAN_STD


def scale_block_output(block: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    """A forward hook for stochastic depth: multiply what the block adds to its input by `block.branch_scale`."""
    if block.branch_scale is None:
        return output
    return inputs[0] + block.branch_scale * (output - inputs[0])


class VisionTransformer(nn.Module):
    """Its single feature map concatenates the patch tokens of four evenly spaced blocks."""

    net: Any

    def __init__(self, name: str, pretrained: bool) -> None:
        super().__init__()
        timm = import_timm(name)
        unsupported_error = UsageError(
            f"{name} is not a plain vision transformer. Try vit_small_patch14_dinov2 or vit_base_patch16_224."
        )
        try:
            self.net = timm.create_model(name, pretrained=pretrained, num_classes=0, dynamic_img_size=True)
        except TypeError:  # an architecture without dynamic_img_size
            raise unsupported_error from None
        except Exception as error:  # any download error
            cause = " ".join(str(error).split())
            raise UsageError(
                f"timm could not load {name} ({cause}). Check the name and the connection, or give --weights FILE."
            ) from None

        is_plain = type(self.net) in (timm.models.VisionTransformer, timm.models.Eva)  # Eva has rotary embeddings
        if not is_plain or type(self.net.patch_embed) is not timm.layers.PatchEmbed or len(self.net.blocks) < 4:
            raise unsupported_error
        if self.net.pos_embed is not None:
            self.net.pos_embed.requires_grad_(False)  # it is resampled in every pass, which has a slow backward

        self.blocks = list(self.net.blocks)
        for block in self.blocks:
            block.branch_scale = None
            block.register_forward_hook(scale_block_output)
        self.attention_layers = [layer for layer in self.net.blocks.modules() if hasattr(layer, "fused_attn")]
        stride = len(self.blocks) // 4
        self.feature_indices = [len(self.blocks) - 1 - stride * offset for offset in (3, 2, 1, 0)]
        self.widths = [4 * self.net.embed_dim]

    def forward(self, x: Tensor, branch_scales: Tensor | None = None) -> list[Tensor]:
        patch_size = self.net.patch_embed.patch_size[0]
        height, width = (max(1, (side + patch_size // 2) // patch_size) for side in x.shape[2:])
        if torch.compiler.is_exporting() or x.shape[2:] != (height * patch_size, width * patch_size):
            x = F.interpolate(x, (height * patch_size, width * patch_size), mode="bilinear")
        if x.is_cpu:  # in bf16 and on few tokens, two matmuls are several times as fast as the fused CPU kernel
            token_count = height * width + self.net.num_prefix_tokens
            for layer in self.attention_layers:
                layer.fused_attn = not torch.is_autocast_enabled("cpu") or token_count > 512
        for index, block in enumerate(self.blocks):
            block.branch_scale = None if branch_scales is None else branch_scales[:, index, None, None]

        features = self.net.forward_intermediates(
            x, self.feature_indices, norm=True, output_fmt="NLC", intermediates_only=True
        )
        return [torch.cat(features, dim=2).unflatten(1, (height, width)).permute(0, 3, 1, 2)]
