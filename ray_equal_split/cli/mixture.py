"""The `plan` command for named sources: what `describe_corpus` says, with no cluster."""

import argparse
import json
import re
from collections.abc import Callable
from decimal import Decimal, InvalidOperation
from typing import Any

from ..corpus import Source, Step
from ..corpus.formats import FORMATS
from ..packing.planning import Job
from ..text import ExampleTokenizer

# Each is given as VALUE for all files, or as NAME=VALUE for one source.
_SOURCE_OPTIONS: dict[str, Callable[[str], Any]] = {
    "format": str,
    "field": str,
    "dtype": str,
    "end_token": int,
    "start_token": int,
    "max_passes": float,
}


def add_arguments(plan: argparse.ArgumentParser) -> None:
    about = "as in Source(); VALUE is for all files, and NAME=VALUE for one --source"
    add = plan.add_argument_group("formats", about).add_argument
    add("--format", action="append", help=f"one of {', '.join(FORMATS)}")
    add("--field", action="append", help="the key of a JSON object under which the rows lie")
    add("--dtype", action="append", help="of flat tokens, such as uint16")
    add("--end-token", action="append", help="the id that ends each document of flat tokens")
    add("--start-token", action="append", help="the id that begins each")

    about = "as in read_corpus(); only an index and a sample are read"
    add = plan.add_argument_group("a mixture, in place of data", about).add_argument
    add("--source", action="append", metavar="NAME=PATH", help="a name may have several paths")
    add("--weight", action="append", metavar="NAME=SHARE", help="of the tokens")
    add("--tokens", type=_count, metavar="N", help="in an epoch, such as 1e12")
    add("--max-passes", action="append", metavar="NAME=N", help="the most passes over a source")
    add("--holdout", type=float, metavar="SHARE", help="of the rows, kept out of training")


def source_for(args: argparse.Namespace, paths: list[str], name: str | None = None) -> Source:
    """The paths with the options that the flags give to all files, or to this source."""
    names = [text.partition("=")[0] for text in args.source or ()]
    options = {}
    for option, parse in _SOURCE_OPTIONS.items():
        values = _by_source(args, option, parse, names)
        options[option] = values.get(name, values.get(None))
    return Source(paths, **options)


def refuse_mixture_flags(args: argparse.Namespace) -> None:
    for flag in ("weight", "tokens", "max_passes", "holdout"):
        if getattr(args, flag) is not None:
            raise ValueError(f"--{flag.replace('_', '-')} needs sources; pass --source NAME=PATH")


def as_flags(advice: str) -> str:
    """Advice to write a `Source`, in the command's terms."""

    def flags(found: re.Match[str]) -> str:
        options = re.findall(r"""(\w+)=["']?([^,"']+)""", found[1])
        return "with " + " ".join(f"--{name.replace('_', '-')} {value}" for name, value in options)

    advice = re.sub(r"""as Source\((?:'[^']*'|"[^"]*"|path), ([^)]*)\)""", flags, advice)
    return advice.replace('format="lines"', "--format lines")


def run(args: argparse.Namespace, column: str, examples: ExampleTokenizer | None, job: Job) -> None:
    # These import Ray, which takes a while and which the rest of the command does without.
    from ..corpus.building import index_sources, new_corpus, with_step
    from ..corpus.chunk import Recipe
    from ..corpus.description import describe
    from ..corpus.options import CorpusOptions
    from ..text.stage import keeps_tokens

    if args.data or args.show:
        raise ValueError("--source describes a mixture, and takes neither other paths nor --show")
    paths: dict[str, list[str]] = {}
    for text in args.source:
        name, _, path = text.partition("=")
        if not (name and path):
            raise ValueError(f"--source must be NAME=PATH, such as web=data/web, not {text!r}")
        paths.setdefault(name, []).append(path)
    weights: Any = _by_source(args, "weight", float, list(paths))
    if None in weights:
        raise ValueError(f"--weight must be NAME=SHARE, such as {min(paths)}={weights[None]}")
    options = CorpusOptions(
        {name: source_for(args, own, name) for name, own in paths.items()},
        weights or None,
        args.tokens,
        args.seed,
        column=column,
        task_options=None,
        damaged=args.damaged or "error",
        holdout=args.holdout,
    )
    options, indexes = index_sources(options)
    corpus = new_corpus(options, indexes, Recipe(options.wanted, False, 1))
    if examples:
        step = Step(
            "tokenize", lambda: examples, keeps_tokens=keeps_tokens(examples), **examples.wanted
        )
        corpus = with_step(corpus, step, options)

    description = describe(corpus)
    report, text = description.to_dict(), str(description)
    if args.max_length and description.tokens is not None:
        steps = report["steps_per_epoch"] = job.steps(-(-description.tokens // args.max_length))
        text += f"\nIn full packs of {args.max_length:,} tokens, that is {steps:,} steps."
    print(json.dumps(report, indent=2) if args.json else text, flush=True)


def _by_source(
    args: argparse.Namespace, option: str, parse: Callable[[str], Any], names: list[str]
) -> dict[str | None, Any]:
    """A flag's values by the source that they name. The value for all has the key None."""
    flag, values = f"--{option.replace('_', '-')}", dict[str | None, Any]()
    for text in getattr(args, option) or ():
        name, _, value = text.rpartition("=")
        if name and name not in names:
            raise ValueError(f"{flag} names {name!r}, but the sources of --source are {names}")
        try:
            values[name or None] = parse(value)
        except ValueError:
            raise ValueError(f"{flag} takes a number, not {value!r}") from None
    return values


def _count(text: str) -> int:
    try:
        return int(Decimal(text.replace(",", "")).to_integral_exact())
    except (InvalidOperation, ValueError, OverflowError):
        raise argparse.ArgumentTypeError(f"must be a number such as 1e12, not {text!r}") from None
