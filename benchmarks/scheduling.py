"""What sharing one scheduler is worth on SmolLM2: concurrent callers, and a common prefix."""

import copy
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count

import atom_hf
from atom_hf.engine.torch_model import engine_for
from benchmarks.contestants import SMOLLM2, table
from benchmarks.corpus import Corpus, read_stories
from benchmarks.timing import in_turns

THREADS, NEW_TOKENS = 16, 64
PROMPTS, PROMPT_TOKENS, PREFIX_TOKENS, ANSWER_TOKENS = 200, 16, 300, 4


def measure(corpus: Corpus) -> None:
    model, tokenizer = atom_hf.load(SMOLLM2)
    stories, numbers = read_stories(corpus.valid), count()
    write = partial(atom_hf.generate_text, model, tokenizer, seed=0, temperature=0.8, top_k=40)

    def excerpts(how_many: int) -> list[str]:
        """Each starts with a number of its own, so that the prefix cache knows none of them."""
        texts = (f"{next(numbers):03}"[::-1] + story for story in stories[:how_many])
        return [tokenizer.decode(tokenizer.encode(text)[:PROMPT_TOKENS]) for text in texts]

    def callers(threads: int, prompts: list[str]) -> list[object]:
        with ThreadPoolExecutor(threads) as pool:
            lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
            return list(pool.map(partial(write, **lengths), prompts))

    def answers(prefix_tokens: int) -> None:
        text = " ".join([*excerpts(1), *stories[-5:]])
        prefix = tokenizer.decode(tokenizer.encode(text)[:prefix_tokens])
        prompts = [prefix + prompt for prompt in excerpts(PROMPTS)]
        write(prompts, min_new_tokens=ANSWER_TOKENS, max_new_tokens=ANSWER_TOKENS)

    twin = copy.deepcopy(model)
    first, later = (_seconds(partial(engine_for, twin)) for _ in range(2))
    del twin
    prompts = excerpts(THREADS)
    assert callers(THREADS, prompts) == callers(1, prompts)
    jobs: dict[str, Callable[[], object]] = {
        "together": lambda: callers(THREADS, excerpts(THREADS)),
        "in turn": lambda: callers(1, excerpts(THREADS)),
        "prefix": partial(answers, PREFIX_TOKENS),
        "no prefix": partial(answers, 0),
    }
    seconds = in_turns({name: partial(_seconds, job) for name, job in jobs.items()}, rounds=1)
    cases = {
        f"{THREADS} callers one after another, against all at once": ("in turn", "together"),
        f"{PROMPTS} prompts after a shared prefix, against without": ("prefix", "no prefix"),
    }
    rows: list[list[object]] = [
        [case, f"{seconds[a]:.1f}", f"{seconds[b]:.1f}", f"{seconds[a] / seconds[b]:.2f}x"]
        for case, (a, b) in cases.items()
    ]
    table(["SmolLM2-135M", "Seconds", "Against", "Ratio"], rows)
    print(f"Packing the weights takes {first:.2f} s, and each later check {1e3 * later:.0f} ms.\n")


def _seconds(job: Callable[[], object]) -> float:
    began = time.perf_counter()
    job()
    return time.perf_counter() - began
