"""The `ray-equal-split` command."""

import argparse
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from . import plan_flags, status
from .advice import as_flags


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="ray-equal-split")
    commands = parser.add_subparsers(dest="command", required=True)
    for command in (plan_flags, status):
        command.add_parser(commands)
    args = parser.parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("default", UserWarning)
            warnings.showwarning = _show_warning
            args.run(args)
    except (TypeError, ValueError) as error:
        print("ray-equal-split: error:", *as_flags(str(error)).split(), file=sys.stderr)
        return 1
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except KeyboardInterrupt:
        return 130
    return 0


def _show_warning(message: Warning | str, *where: Any, **more: Any) -> None:
    print("ray-equal-split: warning:", *str(message).split(), file=sys.stderr)
