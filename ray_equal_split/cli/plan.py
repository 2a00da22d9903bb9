"""The `plan` command."""

import argparse
import dataclasses
import json
import sys
from typing import Any

from .._common.checks import whole_number
from .._common.runs import ceil_div
from ..corpus.building import extended, new_corpus
from ..corpus.chunk.recipe import Recipe
from ..corpus.corpus import Corpus
from ..corpus.description import describe
from ..packing.options import PackOptions
from ..packing.planning.steps import Job
from ..text.stage import look_at_corpus, stage_for
from ..text.tokenizer import ExampleTokenizer
from .report import packing_report
from .show import show
from .sources import corpus_options

_TEXT_OPTIONS = "train_on", "invalid", "rename", "ignore", "split_special_tokens", "join_prompt"


def run(args: argparse.Namespace) -> None:
    if not (args.source or (args.data and args.max_length is not None)):
        args.usage_error("pass data and --max-length, or a mixture with --source NAME=PATH")
    column, examples = _column_and_tokenizer(args)
    tokens = column if column and not examples else PackOptions.column
    job = _fill(Job, vars(args))
    options = corpus_options(args, tokens)
    corpus = new_corpus(options, Recipe.of(options))
    if examples:
        look_at_corpus(corpus, stage := stage_for(examples), examples)
        corpus = extended(corpus, stage, corpus.options)
    if examples and args.show:
        show(corpus, examples, args.show, sys.stderr if args.json else sys.stdout)
    if args.source:
        report, text = _mixture(corpus, args.max_length, job)
    else:
        budgets = dict(args.budget or ())
        packing = _fill(PackOptions, vars(args) | {"column": tokens, "budgets": budgets})
        report, text = packing_report(corpus, examples, packing, job)
    print(json.dumps(report, indent=2) if args.json else text, flush=True)


def _mixture(corpus: Corpus, max_length: int | None, job: Job) -> tuple[dict[str, Any], str]:
    description = describe(corpus)
    report, text = description.to_dict(), str(description)
    if max_length and description.tokens is not None:
        steps = report["steps_per_epoch"] = job.steps(ceil_div(description.tokens, max_length))
        text += f"\nIn full packs of {max_length:,} tokens, that is {steps:,} steps."
    return report, text


def _column_and_tokenizer(args: argparse.Namespace) -> tuple[str | None, ExampleTokenizer | None]:
    column, *others = args.column or [None]
    if others:
        raise ValueError(
            f"--column was given {1 + len(others)} times, and names one column. With --tokenizer, "
            "the columns of a prompt and its answer are found without it"
        )
    whole_number("--show", args.show, least=0)
    if not args.tokenizer:
        for flag in ("chat_template", *_TEXT_OPTIONS, "show"):
            if getattr(args, flag):
                raise ValueError(f"--{flag.replace('_', '-')} needs --tokenizer")
        return column, None
    try:
        template = args.chat_template and args.chat_template.read_text(encoding="utf-8")
    except OSError as error:
        raise ValueError(f"cannot read --chat-template: {error}") from error
    given = {name: value for name in _TEXT_OPTIONS if (value := getattr(args, name))}
    given["rename"] = dict(args.rename or ())
    keep = [name for name, _ in args.budget or ()]
    return column, ExampleTokenizer(
        args.tokenizer, column=column, chat_template=template, keep=keep, **given
    )


def _fill(kind: Any, values: dict[str, Any]) -> Any:
    """The dataclass `kind`, made from those of `values` that it has fields for."""
    return kind(**{f.name: values[f.name] for f in dataclasses.fields(kind) if f.name in values})
