"""The `status` command."""

import argparse
import json
import logging
import os
import socket
import sys
import time
from typing import Any
from urllib.parse import urlsplit

_PATIENCE_S = 10.0


def add_parser(commands: Any) -> None:
    about = "Show how far the splits of every live job are. Run it on a node of the cluster."
    status = commands.add_parser("status", help=about, description=about)
    status.set_defaults(run=run)
    add = status.add_argument
    add("--address", help="HOST:PORT of the head (default: RAY_ADDRESS, or the cluster found here)")
    add("--json", action="store_true", help="print JSON, for scripts")
    add("--watch", type=float, nargs="?", const=2.0, metavar="SECONDS", help="repeat (default: 2)")


def run(args: argparse.Namespace) -> None:
    if args.watch is not None and not args.watch > 0:
        raise ValueError(f"--watch takes a number of seconds above 0, not {args.watch}")
    import ray  # Late, so that `--help` is quick.

    from ..split.directory import progress_of_all

    if not ray.is_initialized():
        _attach(args.address or os.environ.get("RAY_ADDRESS") or "auto")
    while True:
        jobs = progress_of_all(_PATIENCE_S)
        if args.watch and not args.json:
            print("\033[H\033[J" if sys.stdout.isatty() else "", time.strftime("%X"), sep="")
        print(_as_json(jobs) if args.json else _as_text(jobs), flush=True)
        if not args.watch:
            return
        time.sleep(args.watch)


def _attach(address: str) -> None:
    """Join a running cluster. Ray would start one for "local", and try a dead one for minutes."""
    import ray

    from .._ray import find_cluster

    if address == "auto" and not (address := find_cluster()):
        raise ValueError("found no running Ray cluster on this machine; pass --address HOST:PORT")
    head = urlsplit(f"//{address}")
    if "://" in address or not (head.hostname and head.port):
        raise ValueError(f"the address must be the head's HOST:PORT, not {address!r}")
    try:
        socket.create_connection((head.hostname, head.port), _PATIENCE_S).close()
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except OSError as error:
        raise ValueError(f"no Ray cluster answers at {address}: {error}") from None


def _as_json(jobs: dict[str, Any]) -> str:
    def fields(job: Any) -> dict[str, Any]:
        return {"splits": [], "verdict": str(job)} if isinstance(job, Exception) else job.to_dict()

    return json.dumps([{"name": name} | fields(job) for name, job in jobs.items()])


def _as_text(jobs: dict[str, Any]) -> str:
    def title(name: str, job: Any) -> str:
        return name if isinstance(job, Exception) else f"{job.dataset} ({name})"

    tables = (f"{title(name, job)}\n{job}" for name, job in jobs.items())
    return "\n\n".join(tables) or "No job on this cluster has splits."
