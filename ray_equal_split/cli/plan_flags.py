"""The flags of the `plan` command. Showing them imports no Ray."""

import argparse
from pathlib import Path
from typing import Any

from ..packing.options import ALGORITHMS, OVERLONG, PackOptions
from ..text.options import TRAIN_ON
from .sources import add_source_flags


def add_parser(commands: Any) -> None:
    about = "Count the packs, padding and steps that a dataset gives. No cluster is started."
    plan = commands.add_parser("plan", help=about, description=about)
    plan.set_defaults(run=_run, usage_error=plan.error)
    plan.add_argument("data", nargs="*", help="files, folders, globs or URLs, as for read_corpus()")
    plan.add_argument(
        "--column",
        action="append",
        help="the column of token ids (default: input_ids), or with --tokenizer of the examples",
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
    add("--join-prompt", action="store_true", help="an answer continues its prompt as it stands")
    add(
        "--show",
        type=int,
        default=0,
        metavar="N",
        help="print N examples, and mark the tokens in the loss",
    )

    add = plan.add_argument_group("packing, as in pack()").add_argument
    add("--max-length", type=int, metavar="N", help="positions in a pack")
    add("--algorithm", choices=ALGORITHMS, default=PackOptions.algorithm, help="default: ffd")
    add("--overlong", choices=OVERLONG, default="truncate", help="default: truncate")
    add("--window", type=int, default=PackOptions.window, metavar="N", help="default: %(default)s")
    add("--align", type=int, default=1, metavar="N", help="round each length up to a multiple")
    add("--max-sequences", type=int, metavar="N", help="the most sequences in a pack")
    add(
        "--balance",
        type=int,
        metavar="N",
        help="give each run of this many packs a similar attention cost",
    )
    add("--budget", type=_budget, action="append", metavar="COLUMN=N", help="the most in a pack")
    add("--unpad", action="store_true", help="remove tokens whose attention_mask is 0")
    add("--share-prefix", action="store_true", help="store a group's common beginning once")
    add(
        "--seed",
        type=int,
        default=0,
        metavar="N",
        help="the seed of the order of rows and of packs",
    )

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


def _run(args: argparse.Namespace) -> None:
    from .plan import run

    run(args)
