"""Where a model runs. Importing this imports no torch."""

import logging
import os
import shutil
from pathlib import Path
from typing import TYPE_CHECKING

from atom_hf.modeling.errors import AtomError

if TYPE_CHECKING:
    import torch

logger = logging.getLogger(__name__)

AUTO = "auto"
# The CPU engine has such a model's answer before torch, which a GPU needs, has been imported.
SMALL_MODEL = 50_000_000
RULE = (
    f"a GPU if there is one, but a Mac or a model under {SMALL_MODEL // 10**6}M parameters "
    "generates on the CPU"
)


def choose_device(name: str | torch.device | None = None) -> torch.device:
    """The named device, if the machine has it. With no name, or "auto", a GPU if there is one."""
    import torch

    best = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    if name is None or name == AUTO:
        return best
    try:
        device = torch.device(name)
    except RuntimeError, TypeError:
        device = None
    if not device or device.type not in ("cpu", best.type):
        present = " or ".join(dict.fromkeys(["cpu", best.type]))
        raise AtomError(f"This machine has no device {str(name)!r}. Use {present}.")
    if device.type != "cpu" and (device.index or 0) >= (count := torch.accelerator.device_count()):
        raise AtomError(f"This machine has no device {str(name)!r}: it has {count} of that kind.")
    return device


def announce_device(name: str | None, reason_for_cpu: str | None = None) -> str:
    """Chooses, and logs the choice with its reason. A named device outranks `reason_for_cpu`."""
    if name not in (None, AUTO):
        device, reason = name if name == "cpu" else str(choose_device(name)), "as asked"
    elif reason_for_cpu:
        device, reason = "cpu", reason_for_cpu
    else:
        device = str(choose_device())
        reason = "as no GPU was found" if device == "cpu" else "the default where there is a GPU"
    logger.info(f"Running on {device}, {reason}.")
    return device


def why_generate_on_cpu(parameters: int | None, quantize: str | None) -> str | None:
    """None where torch has to be asked for a GPU."""
    if parameters is not None and parameters < SMALL_MODEL:
        return f"the default for a model under {SMALL_MODEL // 10**6}M parameters"
    if quantize:
        return f"where {quantize} runs"
    has_driver = shutil.which("nvidia-smi") or Path("/dev/kfd").exists()  # NVIDIA's, or AMD's
    if not has_driver or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return "as no CUDA GPU was found"
    return None
