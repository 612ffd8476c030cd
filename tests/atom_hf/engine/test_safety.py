"""The engine is never stale, and survives what programs do around it."""

import copy
import gc
import itertools
import os
import sys
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch

import atom_hf
from atom_hf import AtomError
from atom_hf.engine import compiler, thread_pool
from atom_hf.engine.torch_model import engine_for, read_llama
from tests.support import forked_python, interrupt_after, posix_only, through_torch

SETTINGS = {"seed": 0, "max_new_tokens": 40, "min_new_tokens": 40}


def write(model, tokenizer, prompt="The dog", **more):
    return atom_hf.generate_text(model, tokenizer, prompt, **SETTINGS | more)


def down(model):
    return model.model.layers[0].mlp.down_proj


def train(model, optimizer=torch.optim.SGD, **options):
    ids = torch.arange(30)[None]
    model(ids, labels=ids).loss.backward()
    optimizer(model.parameters(), 0.5, **options).step()


CHANGES = {
    "training": train,
    "a fused optimizer": lambda m: train(m, torch.optim.AdamW, fused=True),
    "loading": lambda m: m.load_state_dict({k: v * 0.7 for k, v in m.state_dict().items()}),
    "signs, through .data": lambda m: down(m).weight.data.neg_(),
    "order, through .data": lambda m: down(m).weight.data.copy_(down(m).weight.data.flip(0)),
    "one number, through NumPy": lambda m: m.model.norm.weight.data.numpy().put(3, 90),
    "a new tensor": lambda m: setattr(down(m).weight, "data", down(m).weight.data * 3),
    "rope": lambda m: m.model.rotary_emb.inv_freq.mul_(3),
    "a layer less": lambda m: m.model.layers.pop(1),
    "a hook": lambda m: down(m).register_forward_hook(lambda module, inputs, output: -output),
    "a bias": lambda m: setattr(down(m), "bias", torch.nn.Parameter(torch.ones(48))),
    "an activation": lambda m: setattr(m.model.layers[0].mlp, "act_fn", torch.nn.Tanh()),
    "a forward": lambda m: setattr(m.model.layers[0].mlp, "forward", torch.zeros_like),
    "an epsilon": lambda m: setattr(m.model.layers[0].input_layernorm, "variance_epsilon", 1.0),
    "an adapter": lambda m: peft.get_peft_model(
        m, peft.LoraConfig(target_modules=["down_proj"], lora_alpha=99, init_lora_weights=False)
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_model_gives_torchs_new_text(tiny, change):
    torch.manual_seed(0)
    model, tokenizer = copy.deepcopy(tiny[0]), tiny[1]
    assert read_llama(model)
    before, rounded = write(model, tokenizer), write(model, tokenizer, quantize="int8")
    CHANGES[change](model)
    after = write(model, tokenizer)
    assert write(model, tokenizer, quantize="int8") != rounded
    with through_torch(model):
        assert write(model, tokenizer) == after != before


def test_a_write_through_an_older_numpy_view_is_noticed(tiny):
    model = copy.deepcopy(tiny[0])
    view = down(model).weight.detach().numpy()
    before = engine_for(model)
    assert engine_for(model) is before
    view[0, 0] += 1
    assert engine_for(model) is not before


def test_unchanged_weights_are_not_read_again(tiny, monkeypatch):
    model = copy.deepcopy(tiny[0])
    engine = engine_for(model)
    monkeypatch.setattr(thread_pool.THREAD_POOL, "run", pytest.fail)
    assert engine_for(model) is engine


@pytest.mark.parametrize("quantize", [None, "int8"])
@pytest.mark.parametrize("name", ["model.norm.weight", "model.layers.0.mlp.up_proj.weight"])
def test_damaged_weights_are_an_error(tiny, name, quantize):
    model = copy.deepcopy(tiny[0])
    model.get_parameter(name).data[0] = torch.nan
    with pytest.raises(AtomError, match="not finite"):
        write(model, tiny[1], quantize=quantize)


def test_asking_for_hidden_states_does_not_turn_the_engine_off(tiny):
    model = copy.deepcopy(tiny[0])
    model(torch.arange(3)[None], output_hidden_states=True)
    assert read_llama(model)


def test_logits_at_the_lowest_float_still_give_a_real_token(tiny):
    def lower(index, window, logits):
        logits[:] = -torch.inf
        logits[70] = torch.finfo(torch.float32).min

    assert write(*tiny, steer=lower) == "The dog" + tiny[1].decode([70] * 40)


def test_callers_at_once_and_abandoned_streams_do_not_disturb_each_other(tiny, mini):
    jobs = [(*pair, prompt) for pair in (tiny, mini) for prompt in ("A", "The cat", "Tom")] * 3
    expected = [write(*job) for job in jobs]
    paused = atom_hf.stream_text(*mini, "Tom", **SETTINGS)
    start = next(paused)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(write, *zip(*jobs, strict=True))) == expected
    assert "Tom" + start + "".join(paused) == expected[-1]


@posix_only
def test_an_interrupt_at_any_moment_leaves_it_working(tiny):
    expected, endless = write(*tiny), {"min_new_tokens": 10**5, "max_new_tokens": 10**5}
    for moment in range(1, 30):
        interrupt_after(moment * 3e-4, lambda: write(*tiny, **endless))
        assert write(*tiny) == expected


@posix_only
def test_a_forked_data_loader_can_generate(tiny):
    expected = write(*tiny)
    loader = torch.utils.data.DataLoader(
        ["The dog"] * 2, num_workers=2, collate_fn=lambda prompts: write(*tiny, *prompts),
        multiprocessing_context="fork", timeout=60,
    )  # fmt: skip
    assert [*loader, write(*tiny)] == [expected] * 3


def test_nothing_is_kept_from_call_to_call_or_after_the_model(tiny):
    """The seeds repeat, since the prefix cache is meant to keep a page for each new text."""
    model, held = copy.deepcopy(tiny[0]), []
    tracemalloc.start()
    for calls in (50, 150, 150, 150):
        for call in range(calls):
            model.generate_text(tiny[1], "A", max_new_tokens=2, seed=call % 10)
        sys._clear_internal_caches()  # which holds on to a few thousand attribute names
        gc.collect()
        held.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    # A leak shows in every round, and what another thread or a library's cache adds does not.
    assert min(after - before for before, after in itertools.pairwise(held)) < 5 * 150, held
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


REMOTE = """
import sys
from transformers import AutoModelForCausalLM, AutoTokenizer

model = AutoModelForCausalLM.from_pretrained(sys.argv[1], trust_remote_code=True)
tokenizer = AutoTokenizer.from_pretrained(sys.argv[1], trust_remote_code=True)
assert type(model).__module__.startswith("transformers_modules")
settings = {"seed": 0, "max_new_tokens": 40, "min_new_tokens": 40}
print(model.generate_text(tokenizer, "The dog", **settings), end="")
assert model in sys.modules["atom_hf.engine.torch_model"]._ENGINES
"""


def test_remote_code_finds_the_engine(tiny, standard):
    assert forked_python("-c", REMOTE, standard).stdout == write(*tiny)


def test_a_quota_of_one_cpu_starts_no_worker(tiny, tmp_path, monkeypatch):
    expected = write(*tiny)
    (tmp_path / "cpu.max").write_text("100000 100000")
    monkeypatch.setattr(thread_pool, "CGROUP", tmp_path)
    pool = thread_pool.ThreadPool()
    monkeypatch.setattr(pool, "_wake", pytest.fail)
    for module in ("batch", "fingerprint", "weights"):
        monkeypatch.setattr(f"atom_hf.engine.{module}.THREAD_POOL", pool)
    assert write(copy.deepcopy(tiny[0]), tiny[1]) == expected


@pytest.fixture
def compilations(monkeypatch, tmp_path):
    """An install with empty caches. Compiling is counted, and gives the code that is at hand."""
    compiler.compiled_work()
    code = compiler._read(compiler._cache_files())
    calls = []
    monkeypatch.setattr(compiler, "_compile", lambda: calls.append(1) or code)
    monkeypatch.setattr(compiler, "FOLDER", tmp_path)
    monkeypatch.delenv("NUMBA_CACHE_DIR", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", os.fspath(tmp_path / "home"))
    return calls


@pytest.mark.parametrize("place", ["__pycache__", "home/numba", "chosen"])
def test_the_kernels_compile_once_into_a_writable_place(compilations, tmp_path, monkeypatch, place):
    if place == "home/numba":
        (tmp_path / "__pycache__").touch()  # which stops even root's writes
    elif place == "chosen":
        monkeypatch.setenv("NUMBA_CACHE_DIR", os.fspath(tmp_path / place))
    assert all(compiler.compiled_work.__wrapped__() for _ in "12")
    assert len(compilations) == 1
    assert [file.parent for file in tmp_path.rglob("kernels-*")] == [tmp_path / place]


def test_damaged_kernels_are_compiled_again(compilations, tmp_path):
    compiler.compiled_work.__wrapped__()
    (file,) = tmp_path.rglob("kernels-*")
    file.write_bytes(file.read_bytes()[:-100])
    compiler.compiled_work.__wrapped__()
    assert len(compilations) == 2
