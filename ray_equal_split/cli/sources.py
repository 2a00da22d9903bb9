"""The flags of the `plan` command that say what to read."""

import argparse
from collections.abc import Callable
from decimal import Decimal, InvalidOperation
from typing import Any

from ..corpus.files.names import FORMATS
from ..corpus.options import UNNAMED, CorpusOptions
from ..corpus.source import Source

# Each is given as VALUE for all files, or as NAME=VALUE for one source.
_SOURCE_OPTIONS: dict[str, Callable[[str], Any]] = {
    "format": str,
    "field": str,
    "dtype": str,
    "end_token": int,
    "start_token": int,
    "max_passes": float,
}


def add_source_flags(plan: argparse.ArgumentParser) -> None:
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
    add(
        "--holdout",
        type=float,
        metavar="SHARE",
        help="the share of rows that is kept out of training",
    )


def corpus_options(args: argparse.Namespace, column: str) -> CorpusOptions:
    """Those of a job's `read_corpus`, except that this process does all the work."""
    if args.source and (args.data or args.show):
        raise ValueError("--source describes a mixture, and takes neither other paths nor --show")
    for flag in () if args.source else ("weight", "tokens", "max_passes", "holdout"):
        if getattr(args, flag) is not None:
            raise ValueError(f"--{flag.replace('_', '-')} needs sources; pass --source NAME=PATH")
    paths: dict[str, list[str]] = {UNNAMED: args.data} if args.data else {}
    for text in args.source or ():
        name, _, path = text.partition("=")
        if not (name and path):
            raise ValueError(f"--source must be NAME=PATH, such as web=data/web, not {text!r}")
        paths.setdefault(name, []).append(path)
    weights: Any = _by_source(args, "weight", float, list(paths))
    if None in weights:
        raise ValueError(f"--weight must be NAME=SHARE, such as {min(paths)}={weights[None]}")
    given = {
        key: _by_source(args, key, parse, list(paths)) for key, parse in _SOURCE_OPTIONS.items()
    }
    sources = {
        name: Source(own, **{key: of.get(name, of.get(None)) for key, of in given.items()})
        for name, own in paths.items()
    }
    return CorpusOptions(
        sources,
        weights or None,
        args.tokens,
        args.seed,
        column=column,
        task_options=None,
        damaged=args.damaged,
        holdout=args.holdout,
    )


def _by_source(
    args: argparse.Namespace, option: str, parse: Callable[[str], Any], names: list[str]
) -> dict[str | None, Any]:
    """A flag's values by the source that they name. The value for all has the key None."""
    flag = f"--{option.replace('_', '-')}"
    values = dict[str | None, Any]()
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
