"""`eval perplexity` and `eval stories`."""

import json
from argparse import Namespace
from typing import Any

from atom_hf.cli.console import table
from atom_hf.cli.options import (
    add_command,
    add_data,
    add_model,
    add_sampling,
    open_model,
    sampling,
    sources,
)
from atom_hf.data.sources import EXAMPLES, count
from atom_hf.evaluation.adherence import measure_stories
from atom_hf.evaluation.perplexity import UNPAIRED, score_source
from atom_hf.hardware import tune_cpu
from atom_hf.modeling.errors import AtomError
from atom_hf.packed.collator import LONGEST_DEFAULT_WINDOW


def add_to(commands: Any) -> None:
    group = commands.add_parser("eval", help="measure perplexity, or how stories keep to requests")
    measures = group.add_subparsers(required=True, metavar="MEASURE")

    perplexity = add_command(measures, "perplexity", "perplexity and bits per byte", _perplexity)
    add_data(perplexity, required=True)
    perplexity.add_argument("--baseline", help="a model to compare with, window by window")
    perplexity.add_argument("--window", type=count, help="default: the context, up to 1,024")
    perplexity.add_argument("--max_windows", type=count, help="of each source (default: all)")
    perplexity.add_argument("--batch_size", type=count, help="windows at a time")

    stories = add_command(measures, "stories", "adherence, unaided and guided", _stories)
    add_data(stories)
    add_sampling(stories)
    stories.add_argument("--stories", type=count, default=200, help="the most to write (200)")
    for parser in (perplexity, stories):
        add_model(parser)
        parser.add_argument("--json", action="store_true")


def _perplexity(options: Namespace) -> None:
    data = sources(options)
    models = [open_model(name) for name in (options.model, options.baseline) if name]
    if models[0][1].get_vocab() != models[-1][1].get_vocab():
        raise AtomError(UNPAIRED)
    contexts = [model.config.max_position_embeddings for model, _ in models]
    window = options.window or min(*contexts, LONGEST_DEFAULT_WINDOW)
    results = []
    tune_cpu(None)
    for name, source in zip(options.data, data, strict=True):
        scores, *baseline = (
            score_source(*pair, source, window, options.max_windows, options.batch_size)
            for pair in models
        )
        paired = scores.against(*baseline) if baseline else {}
        results.append({"data": name, "window": window} | scores.summary() | paired)
    if options.json:
        print(json.dumps(results[0] if len(results) == 1 else results))
        return
    header = ["Data", "Tokens", "Perplexity", "Bits per byte"]
    rows = []
    for result in results:
        row = [result["data"], f"{result['tokens']:,}"]
        for key in ("perplexity", "bits_per_byte"):
            row.append(_with_interval(result[key], result[f"{key}_interval"], ".4f"))
        if options.baseline:
            row.append(f"{result['baseline']['perplexity']:.4f}")
            row.append(_with_interval(result["change"], result["change_interval"], "+.1%"))
        rows.append(row)
    print(table(header + ["Baseline", "Change"] * bool(options.baseline), rows))


def _stories(options: Namespace) -> None:
    options.data, options.seed = options.data or [EXAMPLES], options.seed or 0
    if len(options.data) > 1:
        raise AtomError("`eval stories` takes one --data: a file, a folder or a glob.")
    (source,) = sources(options)
    result = measure_stories(
        *open_model(options.model), source, options.stories, **sampling(options)
    )
    if options.json:
        print(json.dumps(result))
        return
    rows = []
    for name, unaided in result["unaided"].items():
        both = (unaided, result["guided"][name])
        shares = [_with_interval(item["share"], item["interval"], ".1%") for item in both]
        rows.append([name, unaided["stories"], *shares])
    print(table(["Measure", "Stories", "Unaided", "Guided"], rows))
    print("\nHelp needed:", ", ".join(f"{how} {number}" for how, number in result["help"].items()))


def _with_interval(value: float, interval: list[float] | None, form: str) -> str:
    bounds = f" [{interval[0]:{form}}, {interval[1]:{form}}]" if interval else ""
    return f"{value:{form}}{bounds}"
