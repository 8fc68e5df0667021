"""The device, and the floating-point format that networks run in."""

from typing import Any

import torch

from ..errors import UsageError

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def cpu_supports_bf16() -> bool:
    """Whether the CPU has bf16 instructions. Emulating them is far slower than fp32."""
    return torch.cpu._is_avx512_bf16_supported()


def select_precision(device_name: str, precision: str) -> str:
    """Resolve "auto" for that device, and make the device current."""
    try:
        device = torch.zeros(1, device=device_name).device
    except (RuntimeError, AssertionError, ImportError):
        raise UsageError(f"--device {device_name} is not available here. Try --device cpu.") from None

    if device.type == "cuda":
        torch.cuda.set_device(device)
        if precision in ("auto", "bf16"):
            return "bf16" if torch.cuda.get_device_capability()[0] >= 8 else "fp16"  # older GPUs emulate bf16
    if precision == "auto":
        return "bf16" if device.type == "cpu" and cpu_supports_bf16() else "fp32"
    return precision


def adapt_stored_precision(stored: dict[str, Any], device_name: str) -> str:
    """The precision for a stored run on this device: its own if the device is the same and supports it."""
    if device_name != stored["device"]:
        return "auto"
    is_emulated = stored["precision"] == "bf16" and device_name == "cpu" and not cpu_supports_bf16()
    return "fp32" if is_emulated else stored["precision"]
