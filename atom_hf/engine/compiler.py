"""Compiles the kernels once per machine, and keeps the object code.

Later processes link that code with llvmlite alone, which saves the time and memory of Numba.
"""

import ctypes
import hashlib
import logging
import os
import sys
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from atom_hf.files import digest, digest_files

logger = logging.getLogger(__name__)

FOLDER = Path(__file__).parent
CHECKSUM_BYTES = 32
# In Numba's calling convention, places for a result and an exception precede the arguments.
SIGNATURE = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 2, *[ctypes.c_int64] * 6)
_UNUSED = (ctypes.c_void_p * 2)()


@cache
def compiled_work() -> Callable[[int, int, int, int, int, int], object]:
    """`kernels.task_queue.work`, which runs without the GIL."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    paths = _cache_files()
    symbol, _, code = (_read(paths) or _write(paths, _compile())).partition(b"\n")
    machine = llvm.Target.from_default_triple().create_target_machine()
    linker = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    linker.add_object_file(llvm.ObjectFileRef.from_data(code))
    linker.finalize_object()
    function = SIGNATURE(linker.get_function_address(symbol.decode()))
    linker.detach()  # so that the code outlives any thread that runs it as Python exits
    return partial(function, ctypes.addressof(_UNUSED), ctypes.addressof(_UNUSED))


@cache
def _cache_key() -> str:
    sources = [FOLDER / "compiler.py", FOLDER / "layout.py", *sorted(FOLDER.glob("kernels/*.py"))]
    cpu = [llvm.get_process_triple(), llvm.get_host_cpu_name()]
    with suppress(RuntimeError):  # LLVM cannot list them on every system
        cpu.append(llvm.get_host_cpu_features().flatten())
    overrides = [os.environ.get(f"NUMBA_CPU_{name}") for name in ("NAME", "FEATURES")]
    return digest(digest_files(sources), llvmlite.__version__, sys.platform, cpu, overrides)[:16]


def _cache_files() -> list[Path]:
    name = f"kernels-{_cache_key()}.bin"
    if chosen := os.environ.get("NUMBA_CACHE_DIR"):
        return [Path(chosen, name)]
    folders = [FOLDER / "__pycache__"]
    with suppress(RuntimeError):  # the user has no home
        folders.append(Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "numba"))
    return [folder / name for folder in folders]


def _read(paths: list[Path]) -> bytes | None:
    for path in paths:
        with suppress(OSError):
            stored = path.read_bytes()
            if hashlib.sha256(stored[CHECKSUM_BYTES:]).digest() == stored[:CHECKSUM_BYTES]:
                return stored[CHECKSUM_BYTES:]
    return None


def _write(paths: list[Path], content: bytes) -> bytes:
    """To the first place that is writable. If none is, every process compiles."""
    for path in paths:
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            staging = path.with_suffix(f".{uuid.uuid4().hex}.partial")
            staging.write_bytes(hashlib.sha256(content).digest() + content)
            staging.replace(path)
            break
    return content


def _compile() -> bytes:
    """The entry's symbol on one line, and then the object code."""
    logger.warning("Compiling atom-hf's CPU kernels, once for this machine...")
    import numba

    from atom_hf.engine.kernels.intrinsics import KERNEL_OPTIONS
    from atom_hf.engine.kernels.task_queue import work

    dispatcher = numba.njit([(numba.int64,) * 6], **KERNEL_OPTIONS)(work)
    result: Any = dispatcher.overloads[dispatcher.signatures[0]]  # Numba's stubs omit its fields
    _name, _kind, (code, _bitcode) = result.library.serialize_using_object_code()
    return f"{result.fndesc.mangled_name}\n".encode() + code
