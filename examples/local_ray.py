"""Start a Ray cluster on this machine that talks to nothing outside it.

A new cluster asks the cloud providers' metadata addresses where it runs, even with usage
statistics off, unless `~/ray_bootstrap_config.yaml` exists. So its processes get a home folder that
holds this file. The examples, tests and benchmarks all start Ray through this module.
"""

import atexit
import contextlib
import functools
import logging
import os
import site
import socket
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import ray


@functools.cache
def _home() -> tempfile.TemporaryDirectory[str]:
    """One for the whole process: Ray keeps a token there, and reads it only once."""
    home = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
    atexit.register(home.cleanup)
    Path(home.name, "ray_bootstrap_config.yaml").write_text("{}\n")
    return home


@contextlib.contextmanager
def no_cloud_probe() -> Iterator[None]:
    """A cluster started inside this block does not probe, and reports no usage."""
    environment = {
        "HOME": _home().name,
        "USERPROFILE": _home().name,
        # Downloaded models and user-level packages stay in reach.
        "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME", str(Path.home() / ".cache")),
        "PYTHONUSERBASE": site.getuserbase(),
        "AWS_EC2_METADATA_DISABLED": "true",  # For the tests' S3 client.
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Nodes use the loopback address.
    }
    if sys.platform != "win32":
        environment["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)  # Loopback.
    # This process may have imported Ray already, and read the loopback setting then.
    loopback = mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False)
    with mock.patch.dict(os.environ, environment), loopback:
        yield


@contextlib.contextmanager
def local_ray(address: str | None = None, **init_options: Any) -> Iterator[None]:
    """Run a quiet local cluster for this block, or join the one at `address`."""
    with contextlib.nullcontext() if address else no_cloud_probe():
        if not address:
            # Each training worker reserves a CPU, and Ray Data needs some of its own.
            init_options.setdefault("num_cpus", max(8, os.cpu_count() or 1))
            init_options.setdefault("include_dashboard", False)
        ray.init(address or "local", logging_level=logging.WARNING, **init_options)
        context = ray.data.DataContext.get_current()
        context.enable_progress_bars = False
        context.print_on_execution_start = False
        logging.getLogger("ray.data").setLevel(logging.WARNING)
        logging.getLogger("ray.data._internal.progress").setLevel(logging.ERROR)
        try:
            yield
        finally:
            ray.shutdown()
