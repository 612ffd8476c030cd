"""What the machine offers, and the settings that follow from it."""

import os
import platform
import shutil
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

import psutil
import torch
from transformers import LlamaConfig

from atom_hf.devices import choose_device
from atom_hf.modeling.errors import AtomError

Precision = Literal["fp32", "bf16", "fp16"]
CACHED_SHAPES = 128  # more than one layer's pass uses


def device_type(use_cpu: bool | None = None) -> str:
    return "cpu" if use_cpu else choose_device().type


def processes() -> int:
    return int(os.environ.get("WORLD_SIZE", "1"))


def choose_precision(device: str, bf16: bool | None = None, fp16: bool | None = None) -> Precision:
    """bf16 where the hardware has it, fp16 with loss scaling on older GPUs, otherwise fp32."""
    launched = os.environ.get("ACCELERATE_MIXED_PRECISION")
    precision: Precision
    if bf16 is not None or fp16 is not None:
        precision = "bf16" if bf16 else "fp16" if fp16 else "fp32"
    elif launched in ("bf16", "fp16"):
        precision = "bf16" if launched == "bf16" else "fp16"
    elif device == "cuda":
        capability = torch.cuda.get_device_capability()[0]
        precision = "bf16" if capability >= 8 else "fp16" if capability == 7 else "fp32"
    else:
        precision = "bf16" if device == "cpu" and cpu_has_bf16() else "fp32"
    if precision == "fp16" and device == "cpu":
        raise AtomError("fp16 needs a GPU. On a CPU, pass --bf16 true or --bf16 false (fp32).")
    return precision


def cpu_has_bf16() -> bool:
    # Torch also runs bf16 without these instructions, by emulation that is slower than fp32.
    features = torch.cpu.get_capabilities()
    return bool(features.get("avx512_bf16") or features.get("amx_bf16"))


def can_compile(device: str) -> bool:
    """Whether the tools that `torch.compile` calls are installed."""
    has_headers = Path(sysconfig.get_path("include"), "Python.h").exists()
    if not (has_headers and shutil.which(os.environ.get("CXX", "g++"))):
        return False
    if device == "cuda":
        return bool(find_spec("triton")) and torch.cuda.get_device_capability()[0] >= 7
    return device == "cpu" and platform.system() == "Linux"


def tune_process() -> None:
    """Settings that cannot be undone, so only the command line makes them."""
    # oneDNN and torch each cache the code for 1,024 shapes of matrix product. Examples of ever new
    # lengths would fill that with a gigabyte. These are read at the first product.
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, str(CACHED_SHAPES))


@contextmanager
def cpu_threads(threads: int | None) -> Iterator[None]:
    """Runs torch on that many threads, or by default on this process's share of the cores."""
    before = torch.get_num_threads()
    # `accelerate launch` sets OMP_NUM_THREADS to 1 unless told otherwise, idling the other cores.
    launched = "ACCELERATE_MIXED_PRECISION" in os.environ or processes() > 1
    if not threads and launched and before == 1:
        cores = psutil.cpu_count(logical=False) or 1
        if hasattr(os, "sched_getaffinity"):
            cores = min(cores, len(os.sched_getaffinity(0)))
        threads = max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", "1")))
    if threads:
        torch.set_num_threads(threads)
    try:
        yield
    finally:
        if torch.get_num_threads() != before:
            torch.set_num_threads(before)


def activation_bytes(config: LlamaConfig) -> int:
    """Of the activations that the layers keep for each token, with room to spare."""
    return 8 * (6 * config.hidden_size + 2 * config.intermediate_size) * config.num_hidden_layers


def micro_batch_tokens(device: str, config: LlamaConfig) -> int:
    """How many tokens to pass through the model at once."""
    per_token = activation_bytes(config)
    if device == "cuda":
        return int(torch.cuda.get_device_properties().total_memory // 2 // per_token)
    return min(4096, 2**30 // per_token)  # twice as many gain a CPU only 2%


def describe_hardware(device: str) -> dict[str, object]:
    cpu = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
    return {
        "device": device,
        "name": torch.cuda.get_device_name() if device == "cuda" else cpu,
        "threads": torch.get_num_threads(),
        "processes": processes(),
        "memory_gb": round(psutil.virtual_memory().total / 2**30, 1),
        "system": platform.platform(),
    }
