"""The `plan` command."""

import argparse
import dataclasses
import json
import sys
from pathlib import Path
from typing import Any

from .._common.checks import whole_number
from .._common.runs import ceil_div
from ..corpus.building import extended, new_corpus
from ..corpus.chunk.recipe import Recipe
from ..corpus.corpus import Corpus
from ..corpus.description import describe
from ..packing.options import ALGORITHMS, OVERLONG, PackOptions
from ..packing.planning.steps import Job
from ..text.options import TRAIN_ON
from ..text.stage import look_at_corpus, step_for
from ..text.tokenizer import ExampleTokenizer
from .report import packing_report
from .show import show
from .sources import add_source_flags, corpus_options

_TEXT_OPTIONS = "train_on", "invalid", "rename", "ignore", "split_special_tokens"


def add_parser(commands: Any) -> None:
    about = "Count the packs, padding and steps that a dataset gives. No cluster is started."
    plan = commands.add_parser("plan", help=about, description=about)
    plan.set_defaults(run=run, usage_error=plan.error)
    plan.add_argument("data", nargs="*", help="files, folders, globs or URLs, as for read_corpus()")
    plan.add_argument(
        "--column",
        action="append",
        help="of token ids (default: input_ids), or with --tokenizer of the examples",
    )
    plan.add_argument(
        "--damaged", choices=("error", "skip"), default="error", help="as in read_corpus()"
    )
    plan.add_argument("--json", action="store_true", help="print JSON, for scripts")

    add_source_flags(plan)

    add = plan.add_argument_group("text, as in tokenize()").add_argument
    add("--tokenizer", help="a Hugging Face name or folder")
    add("--chat-template", type=Path, metavar="FILE", help="in place of the tokenizer's own")
    add("--train-on", choices=TRAIN_ON, help="default: assistant")
    add("--invalid", choices=("error", "drop"), help="default: error")
    add("--rename", type=_renaming, action="append", metavar="THEIRS=OURS", help="a column or key")
    add("--ignore", action="append", metavar="NAME", help="a column or key to leave out")
    add("--split-special-tokens", action="store_true", help="their spellings are plain text")
    add("--show", type=int, default=0, metavar="N", help="print N examples, and what is scored")

    add = plan.add_argument_group("packing, as in pack()").add_argument
    add("--max-length", type=int, metavar="N", help="positions in a pack")
    add("--algorithm", choices=ALGORITHMS, default=PackOptions.algorithm, help="default: ffd")
    add("--overlong", choices=OVERLONG, default="truncate", help="default: truncate")
    add("--window", type=int, default=PackOptions.window, metavar="N", help="default: %(default)s")
    add("--align", type=int, default=1, metavar="N", help="round each length up to a multiple")
    add("--max-sequences", type=int, metavar="N", help="the most sequences in a pack")
    add("--balance", type=int, metavar="N", help="packs in a run of like cost")
    add("--budget", type=_budget, action="append", metavar="COLUMN=N", help="the most in a pack")
    add("--unpad", action="store_true", help="remove tokens whose attention_mask is 0")
    add("--share-prefix", action="store_true", help="store a group's common beginning once")
    add("--seed", type=int, default=0, metavar="N", help="of the order of rows and of packs")

    add = plan.add_argument_group("training").add_argument
    add("--global-batch", type=int, metavar="N", help="packs in an optimizer step, on all ranks")
    add("--world-size", type=int, default=1, metavar="N", help="data-parallel ranks")
    add("--batch-size", type=int, default=1, metavar="N", help="packs in one rank's batch")
    add("--grad-accum", type=int, default=1, metavar="N", help="batches in an optimizer step")
    add("--remainder", choices=("drop", "pad"), default="drop", help="default: drop")


def _budget(text: str) -> tuple[str, int]:
    name, _, most = text.rpartition("=")
    if not (name and most.isdigit()):
        raise argparse.ArgumentTypeError(f"must be COLUMN=N, such as images=8, not {text!r}")
    return name, int(most)


def _renaming(text: str) -> tuple[str, str]:
    theirs, _, ours = text.rpartition("=")
    if not (theirs and ours):
        raise argparse.ArgumentTypeError(f"must be THEIRS=OURS, such as query=prompt, not {text!r}")
    return theirs, ours


def run(args: argparse.Namespace) -> None:
    if not (args.source or (args.data and args.max_length is not None)):
        args.usage_error("pass data and --max-length, or a mixture with --source NAME=PATH")
    column, examples = _column_and_tokenizer(args)
    tokens = column if column and not examples else PackOptions.column
    job = _fill(Job, vars(args))
    options = corpus_options(args, tokens)
    corpus = new_corpus(options, Recipe.of(options))
    if examples:
        look_at_corpus(corpus, step := step_for(examples), examples)
        corpus = extended(corpus, step, corpus.options)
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
