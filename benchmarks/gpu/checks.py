"""Whether a device gives what the CPU gives."""

import copy
import warnings
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import LlamaConfig, LlamaForCausalLM

import atom_hf
from atom_hf.packed.attention import attend
from atom_hf.packed.batch import PackedBatch
from atom_hf.packed.collator import collate
from atom_hf.packed.forward import PackedForward
from benchmarks.gpu.bench import AfterSteps, Bench

# Each precision's dtype, and the relative error that it may leave in a gradient.
PRECISIONS = {
    "fp32": (torch.float32, 1e-4),
    "bf16": (torch.bfloat16, 0.05),
    "fp16": (torch.float16, 0.01),
}
# They grow and shrink, so graphs are both captured anew and padded.
BATCHES = ([40, 9, 130], [300, 2, 17, 17], [5, 60], [128, 128])


class Check(NamedTuple):
    name: str
    value: float
    limit: float

    @property
    def holds(self) -> bool:
        return self.value <= self.limit


class Crash(Exception):
    pass


def run(bench: Bench) -> Iterator[Check]:
    for part in (gradients, attention_memory, training, lora, generation):
        yield from part(bench)


def _precisions(bench: Bench) -> list[str]:
    has_bf16 = not bench.is_gpu or torch.cuda.is_bf16_supported(including_emulation=False)
    return ["fp32", *["bf16"] * has_bf16, *["fp16"] * bench.is_gpu]


def gradients(bench: Bench) -> Iterator[Check]:
    """Against a stock Llama in fp32 on the CPU, over micro-batches that add up."""
    torch.manual_seed(0)
    shape = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.1}
    stock = LlamaForCausalLM(LlamaConfig(vocab_size=500, tie_word_embeddings=True, **shape | heads))
    rng = np.random.default_rng(0)
    batches = [
        collate(
            [
                {"input_ids": rng.integers(500, size=n), "trained": np.arange(n) >= n // 3}
                for n in lengths
            ]
        )
        for lengths in BATCHES
    ]

    def gradient(model: LlamaForCausalLM, forward: Any, dtype: torch.dtype) -> torch.Tensor:
        for batch in batches:
            with torch.autocast(model.device.type, dtype, enabled=dtype != torch.float32):
                loss = forward(**batch)["loss"]
            (256 * loss).backward()  # as a loss scaler would
        return torch.cat([weight.grad.flatten().cpu() for weight in model.parameters()])

    untouched = copy.deepcopy(stock)
    expected = gradient(stock, stock, torch.float32)
    cases = [(name, False) for name in _precisions(bench)] + [("fp16", True)] * bench.is_gpu
    for name, as_t4 in cases:
        model, (dtype, limit) = copy.deepcopy(untouched).to(bench.device), PRECISIONS[name]
        with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION) if as_t4 else nullcontext():
            found = gradient(model, PackedForward(model, graphed=True), dtype)
        error = float((found - expected).norm() / expected.norm())
        yield Check(f"Gradient error, {name}{' without FlashAttention' * as_t4}", error, limit)


def attention_memory(bench: Bench) -> Iterator[Check]:
    """What attention saves for the backward pass, with one long row among short ones."""

    def saved_bytes(lengths: list[int]) -> int:
        positions = torch.cat([torch.arange(length) for length in lengths])
        batch = PackedBatch.of(positions, positions, positions).to(torch.device(bench.device))
        dtype = torch.float16 if bench.is_gpu else torch.float32
        query, key, value = (
            torch.ones(len(positions), heads, 64, dtype=dtype, device=bench.device).requires_grad_()
            for heads in (9, 3, 3)
        )
        saved: list[torch.Tensor] = []
        with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda unused: query):
            attend(query, key, value, batch, 0.0)
        return sum(item.nbytes for item in saved)

    ratio = saved_bytes([1000] + [30] * 50) / (saved_bytes([1000]) + 50 * saved_bytes([30]))
    yield Check("Attention's memory for 51 rows, over theirs alone", ratio, 1.5)


def training(bench: Bench) -> Iterator[Check]:
    """Whole runs, by their validation loss."""
    steps = 40 if bench.is_gpu else 4

    def train(name: str, device: str, precision: str, actions: Any = None) -> float:
        done = atom_hf.pretrain(
            bench.text, tokenizer=bench.tokenizer, hidden_size=64, num_hidden_layers=2,
            max_steps=steps, batch_size=8, sequence_length=64, eval_tokens=4096,
            save_steps=steps // 2, device=device, bf16=precision == "bf16",
            fp16=precision == "fp16", output_dir=bench.folder / name,
            grow_layers=False, sampled_softmax=0, callbacks=[AfterSteps(actions or {})],
        )  # fmt: skip
        return done.results["eval_loss"]

    def crash() -> None:
        raise Crash

    reference = train("reference", "cpu", "fp32")
    for precision in _precisions(bench)[not bench.is_gpu :]:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            watch = torch.cuda.set_sync_debug_mode
            watching = {3: partial(watch, "warn"), 19: partial(watch, "default")}
            loss = train(precision, bench.device, precision, watching if bench.is_gpu else None)
        yield Check(f"Loss beside the CPU's, {precision}", abs(loss / reference - 1), 0.01)
        if bench.is_gpu:
            waits = sum("called a synchronizing" in str(item.message) for item in caught)
            yield Check(f"Synchronisations between two logs, {precision}", waits, 0)
    own, cpu = (bench.device, _precisions(bench)[-1]), ("cpu", "fp32")
    for first, second in dict.fromkeys([(own, own), (own, cpu), (cpu, own)]):
        name = f"{' '.join(first)} resumed as {' '.join(second)}"
        with suppress(Crash):
            train(name, *first, {steps // 2 + 1: crash})
        yield Check(f"Loss of {name}", abs(train(name, *second) / reference - 1), 0.01)


def lora(bench: Bench) -> Iterator[Check]:
    def loss(name: str, device: str, bf16: bool | None) -> float:
        done = atom_hf.sft(
            lora_rank=8, max_steps=10 if bench.is_gpu else 1, batch_size=4, device=device,
            bf16=bf16, output_dir=bench.folder / name,
        )  # fmt: skip
        return done.results["eval_loss"]

    error = abs(loss("lora", bench.device, None) / loss("lora-fp32", "cpu", False) - 1)
    yield Check("LoRA's loss beside the CPU's", error, 0.01)


def generation(bench: Bench) -> Iterator[Check]:
    model, tokenizer = atom_hf.load(dtype=torch.float32)
    prompts = ["Once upon a time", "Tom and his dog went to the", "One day, a little bird saw a"]
    write = partial(atom_hf.generate_text, tokenizer=tokenizer, prompt=prompts, max_new_tokens=40)
    for name, temperature in (("Greedy", 0.0), ("Seeded", 0.8)):
        settings: dict[str, Any] = {"temperature": temperature, "seed": 0, "top_p": 0.9}
        texts = [write(model.to(device), **settings) for device in ("cpu", bench.device)]
        differing = sum(map(str.__ne__, *texts, strict=True))
        yield Check(f"{name} texts that differ from the CPU's", differing, 0)
