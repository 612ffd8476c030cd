"""Tokens a second on a device, ours beside the stock tools' in one process."""

import json
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers as hf
from tokenizers import Tokenizer

import atom_hf
from atom_hf import hardware
from atom_hf.training.shapes import PRESETS
from benchmarks.contestants import table
from benchmarks.gpu.bench import AfterSteps, Bench
from benchmarks.timing import in_turns

COMPILE_MODES = (None, "default", "reduce-overhead")  # the last uses CUDA graphs
NEW_TOKENS = 200


def training(bench: Bench) -> None:
    """The Horizon shape, at a batch that suits a small text and at one that fills an H100."""
    shape = PRESETS["horizon"].model_dump()
    if not bench.is_gpu:
        shape |= {"hidden_size": 40, "num_hidden_layers": 1}
    (file := bench.folder / "shape.json").write_text(json.dumps(shape))
    length, (warm, last) = shape["max_position_embeddings"], (15, 75) if bench.is_gpu else (1, 2)
    precision = hardware.choose_precision(bench.device)
    shared: dict[str, Any] = {"max_steps": last, "use_cpu": not bench.is_gpu, "save_strategy": "no"}
    shared |= {"bf16": precision == "bf16", "fp16": precision == "fp16", "disable_tqdm": True}
    tokenizer = Tokenizer.from_file(str(bench.tokenizer / "tokenizer.json"))
    ids = torch.tensor(tokenizer.encode(bench.text.read_text("utf-8")).ids)
    windows = [{"input_ids": row, "labels": row} for row in ids.unfold(0, length, length)]

    def stock(rows: int, clock: AfterSteps, mode: str | None) -> None:
        config = shape | {"vocab_size": tokenizer.get_vocab_size(), "tie_word_embeddings": True}
        args = hf.TrainingArguments(
            str(bench.folder / "stock"), per_device_train_batch_size=rows, logging_strategy="no",
            torch_compile_mode=mode, optim="adamw_torch_fused", logging_nan_inf_filter=False,
            dataloader_num_workers=2 * bench.is_gpu, dataloader_pin_memory=bench.is_gpu,
            accelerator_config={"non_blocking": True}, **shared,
        )  # fmt: skip
        data = windows * (1 + rows * last // len(windows))  # so that no epoch ends
        model = hf.LlamaForCausalLM(hf.LlamaConfig(**config, use_cache=False))
        trainer = hf.Trainer(model, args, train_dataset=data, callbacks=[clock])
        trainer.remove_callback(hf.PrinterCallback)
        trainer.train()

    def own(rows: int, clock: AfterSteps, compiled: bool) -> None:
        atom_hf.pretrain(
            bench.text, shape=file, tokenizer=bench.tokenizer, batch_size=rows, callbacks=[clock],
            torch_compile=compiled, eval_strategy="no", eval_tokens=length, overwrite=True,
            dataloader_drop_last=True, output_dir=bench.folder / "timed", **shared,
        )  # fmt: skip

    def pace(train: Callable[[int, AfterSteps], None], rows: int) -> float:
        times: list[float] = []
        torch.compiler.reset()  # or a second batch size would be compiled as a dynamic one
        train(rows, AfterSteps(dict.fromkeys((warm, last), lambda: times.append(_now(bench)))))
        return rows * length * (last - warm) / (times[1] - times[0])

    can_compile = bench.is_gpu and hardware.can_compile(bench.device)
    contestants = {
        f"stock Trainer, {f'compiled ({mode})' if mode else 'eager'}": partial(stock, mode=mode)
        for mode in COMPILE_MODES[: 3 if can_compile else 1]
    }
    for compiled in (False, True)[: 1 + can_compile]:
        contestants[f"atom-hf{', compiled' * compiled}"] = partial(own, compiled=compiled)
    batches = (32, 512) if bench.is_gpu else (2,)
    paces = {name: [pace(train, rows) for rows in batches] for name, train in contestants.items()}
    _report("Training, tokens/s", [f"{rows * length:,} a step" for rows in batches], paces)


def generation(bench: Bench) -> None:
    """Sampling from the bundled model, in the precision that the device trains in."""
    dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(
        hardware.choose_precision(bench.device), torch.float32
    )
    model, tokenizer = atom_hf.load(dtype=dtype)
    stock = hf.LlamaForCausalLM(model.config).to(bench.device, dtype).eval()
    stock.load_state_dict(model.to(bench.device).state_dict())
    tokens, prompt = NEW_TOKENS if bench.is_gpu else 2, "Once upon a time"
    settings = {"max_new_tokens": tokens, "min_new_tokens": tokens, "temperature": 0.7, "top_k": 50}

    def pace(write: Callable[[], Any], rows: int) -> float:
        began = _now(bench)
        write()
        return rows * tokens / (_now(bench) - began)

    paces: dict[str, list[float]] = {"stock generate": [], "generate_text": []}
    for rows in (1, 32):
        inputs = tokenizer([prompt] * rows, return_tensors="pt").to(bench.device)
        ways = (
            partial(stock.generate, **inputs, do_sample=True, pad_token_id=0, **settings),
            partial(atom_hf.generate_text, model, tokenizer, [prompt] * rows, **settings),
        )
        turns = {name: partial(pace, way, rows) for name, way in zip(paces, ways, strict=True)}
        for name, median in in_turns(turns, rounds=3).items():
            paces[name].append(median)
    _report("Generating, tokens/s", ["1 prompt", "32 prompts"], paces)


def _now(bench: Bench) -> float:
    if bench.is_gpu:
        torch.cuda.synchronize()
    return time.perf_counter()


def _report(title: str, columns: list[str], paces: dict[str, list[float]]) -> None:
    stock = [row for name, row in paces.items() if name.startswith("stock")]
    best = [max(column) for column in zip(*stock, strict=True)]
    rows: list[list[object]] = [
        [name, *(f"{pace:,.0f} ({pace / top:.2f}x)" for pace, top in zip(row, best, strict=True))]
        for name, row in paces.items()
    ]
    table([title, *columns], rows)
