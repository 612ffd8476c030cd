"""The kernels on CPUs other than this one."""

import os
import pickle
import platform
import shlex
import subprocess
import sys

import llvmlite.binding as llvm
import numpy as np
import pytest
import torch
from llvmlite import ir

from atom_hf.engine.kernels.gemm import int8_sums
from atom_hf.engine.kernels.intrinsics import I64, write
from atom_hf.engine.kernels.target import Target
from atom_hf.engine.layout import BFLOAT16, COMPRESSED, FLOAT32, INT8
from atom_hf.engine.llama import Llama
from atom_hf.engine.torch_model import read_llama
from atom_hf.modeling.interfaces import Request
from atom_hf.modeling.sampling import Sampling
from benchmarks.accuracy import engine_of
from tests.atom_hf.engine.support import random_llama
from tests.support import ROOT

X86, ARM, MAC = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu", "arm64-apple-darwin"


def int8_assembly(target):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    function = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), [I64] * 5), "tile")
    builder = ir.IRBuilder(function.append_basic_block())
    panel, distance, row, in_features, output = function.args
    write(builder, *int8_sums(builder, target, panel, distance, [row], in_features), output)
    builder.ret_void()
    return target.assembly(str(function.module))


@pytest.mark.parametrize(
    ("target", "instruction"),
    [
        (Target(ARM, "neoverse-n1", "+neon"), "sdot"),
        (Target(MAC, "apple-m1", ""), "sdot"),
        (Target(X86, "cascadelake", "+avx2,+avx512bw,+avx512vnni"), "vpdpbusd"),
        (Target(X86, "alderlake", "+avx2,+avxvnni,-avx512bw"), "vpdpbusd"),
        (Target(X86, "haswell", "+avx2"), "vpmaddwd"),
    ],
    ids=lambda each: getattr(each, "cpu", each),
)
def test_int8_uses_the_cpus_dot_product(target, instruction):
    assert instruction in int8_assembly(target)


def test_an_older_arm_gets_no_instruction_that_it_lacks():
    assert "sdot" not in int8_assembly(Target(ARM, "cortex-a72", "+neon"))


def arrays_of(model):
    shape, tensors, inv_freq = read_llama(model)
    arrays = {name: tensor.detach().numpy().copy() for name, tensor in tensors.items()}
    return Llama(shape, arrays, inv_freq.numpy())


def greedy(prompt, tokens, **more):
    return Request(prompt, Sampling(tokens, temperature=0), **more)


@torch.no_grad()
def check_process(command, env, mini, file):
    """Every format gives torch's logits there, and a trained model writes what it does here."""
    rope = {"rope_type": "yarn", "factor": 2.0, "rope_theta": 500.0}
    exact, rounded = (random_llama(rope_parameters=rope) for _ in "12")
    rounded.bfloat16().float()
    prompts = [torch.randint(301, (n,)).tolist() for n in (1, 31, 290, 32, 2, 3, 4, 5, 200)]
    requests = [greedy(ids, 3, logprobs_from=len(ids), top_logprobs=301) for ids in prompts]
    requests[2] = greedy(prompts[2], 6, logprobs_from=290, top_logprobs=301)  # which ends alone
    models = {FLOAT32: exact, INT8: exact, BFLOAT16: rounded, COMPRESSED: rounded}
    cases = [
        (arrays_of(m), form == INT8, form == COMPRESSED, requests) for form, m in models.items()
    ]
    story = greedy(mini[1].encode("Once upon a time"), 30)
    cases += [(arrays_of(mini[0]), quantised, False, [story]) for quantised in (False, True)]
    file.write_bytes(pickle.dumps(cases))

    command = [*command, "-m", "tests.atom_hf.engine.run_cases", file]
    printed = subprocess.check_output(command, cwd=ROOT, env=os.environ | env, text=True)
    *results, plain, quantised = pickle.loads(file.read_bytes())
    assert [form for form, _ in results] == list(models)
    for form, generations in results:
        for prompt, (tokens, ids, logprobs) in zip(prompts, generations, strict=True):
            logits = models[form](torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
            expected = np.take_along_axis(logits.log_softmax(1).numpy(), ids, 1)
            error = np.abs(logprobs - expected).max() / logits.std().item()
            assert error < (0.2 if form == INT8 else 1e-4)
    for is_int8, (_, [(tokens, _, _)]) in enumerate([plain, quantised]):
        assert tokens == engine_of(mini[0], is_int8).submit(story).result().tokens
    return printed.split()


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 features")
@pytest.mark.parametrize(
    ("cpu", "features", "lanes"), [("haswell", "+avx2,+fma", "8"), ("generic", "", "4")]
)
def test_the_portable_kernels(mini, tmp_path, cpu, features, lanes):
    env = {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": features}
    assert check_process([sys.executable], env, mini, tmp_path / "cases") == [
        lanes,
        "False",
        "False",
    ]


@pytest.mark.skipif("ARM_PYTHON" not in os.environ, reason="needs ARM_PYTHON; see docs/engine.md")
def test_the_kernels_under_arm_emulation(mini, tmp_path):
    command = shlex.split(os.environ["ARM_PYTHON"])
    env = {"NUMBA_CPU_NAME": "neoverse-n1"}  # since the emulator shows the host's /proc/cpuinfo
    assert check_process(command, env, mini, tmp_path / "cases") == ["4", "False", "True"]
