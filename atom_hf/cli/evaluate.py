"""`eval task`, `eval perplexity` and `eval stories`."""

import json
from argparse import Namespace
from dataclasses import asdict

import atom_hf
from atom_hf.cli.console import table
from atom_hf.cli.options import (
    Commands,
    add_command,
    add_data,
    add_device,
    add_model,
    add_quantize,
    add_sampling,
    open_for_inference,
    open_model,
    reading,
    sampling,
)
from atom_hf.cli.replies import add_answers, answers
from atom_hf.cli.task_report import task_report
from atom_hf.evaluation.intervals import Interval
from atom_hf.modeling.errors import AtomError
from atom_hf.validation import count


def add_to(commands: Commands) -> None:
    group = commands.add_parser("eval", help="measure accuracy, perplexity or adherence")
    measures = group.add_subparsers(required=True, metavar="MEASURE")

    task = add_command(measures, "task", "accuracy on prompts with known responses", _task)
    add_data(task, required=True)
    add_answers(task)
    task.add_argument("--baseline", help="a model to compare with, row by row")
    task.add_argument("--max_new_tokens", type=count)
    add_quantize(task)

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
    for parser in (task, perplexity, stories):
        add_model(parser)
        add_device(parser)
        parser.add_argument("--json", action="store_true")


def _task(options: Namespace) -> None:
    names = ("system", "max_new_tokens", "quantize")
    settings = (
        {name: getattr(options, name) for name in names} | answers(options) | reading(options)
    )
    if len(options.data) > 1:
        raise AtomError("`eval task` takes one --data: a file, a folder or a glob.")
    model, tokenizer = open_for_inference(options)
    if options.baseline:
        settings["baseline"] = open_for_inference(
            Namespace(**vars(options) | {"model": options.baseline})
        )
    result = atom_hf.evaluate_task(model, tokenizer, options.data[0], **settings)
    print(json.dumps(asdict(result)) if options.json else task_report(result))


def _perplexity(options: Namespace) -> None:
    model, tokenizer = open_model(options.model, options.device)
    settings = {name: getattr(options, name) for name in ("window", "max_windows", "batch_size")}
    settings["baseline"] = (
        open_model(options.baseline, options.device) if options.baseline else None
    )
    results = {
        name: atom_hf.evaluate_perplexity(model, tokenizer, name, **settings, **reading(options))
        for name in options.data
    }
    if options.json:
        listed = [{"data": name} | asdict(result) for name, result in results.items()]
        print(json.dumps(listed[0] if len(listed) == 1 else listed))
        return
    header = ["Data", "Tokens", "Perplexity", "Bits per byte"]
    rows = []
    for name, result in results.items():
        row = [
            name,
            f"{result.tokens:,}",
            _with_interval(result.perplexity, result.perplexity_interval, ".4f"),
            _with_interval(result.bits_per_byte, result.bits_per_byte_interval, ".4f"),
        ]
        if result.baseline and result.change is not None:
            row.append(f"{result.baseline.perplexity:.4f}")
            row.append(_with_interval(result.change, result.change_interval, "+.1%"))
        rows.append(row)
    print(table(header + ["Baseline", "Change"] * bool(options.baseline), rows))


def _stories(options: Namespace) -> None:
    from atom_hf.data.sources import EXAMPLES

    data, *others = options.data or [EXAMPLES]
    if others:
        raise AtomError("`eval stories` takes one --data: a file, a folder or a glob.")
    settings = sampling(options) | reading(options) | {"seed": options.seed or 0}
    model, tokenizer = open_for_inference(options)
    result = atom_hf.evaluate_stories(model, tokenizer, data, stories=options.stories, **settings)
    if options.json:
        print(json.dumps(asdict(result)))
        return
    rows = []
    for name, unaided in result.unaided.items():
        columns = (unaided, result.guided[name], result.real[name])
        shares = [_with_interval(item.share, item.interval, ".1%") for item in columns]
        rows.append([name, unaided.stories, *shares])
    print(table(["Measure", "Stories", "Unaided", "Guided", "Real"], rows))
    print("\nHelp needed:", ", ".join(f"{how} {number}" for how, number in result.help.items()))


def _with_interval(value: float, interval: Interval | None, form: str) -> str:
    bounds = f" [{interval[0]:{form}}, {interval[1]:{form}}]" if interval else ""
    return f"{value:{form}}{bounds}"
