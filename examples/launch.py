"""Start a `TorchTrainer` job on whatever the cluster has."""

import argparse
import sys
import tempfile
from collections.abc import Callable
from typing import Any

import ray
from ray.train import FailureConfig, RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer


def cluster_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=sys.modules["__main__"].__doc__)
    parser.add_argument("--address", help="of a running Ray cluster (default: start one here)")
    parser.add_argument("--storage", help="a folder that all machines can reach")
    return parser.parse_args()


def fit(
    loop: Callable[..., Any],
    workers: int,
    *,
    storage: str | None = None,
    name: str | None = None,
    gpus: bool = True,
    max_failures: int = 0,
    **trainer_options: Any,
) -> Any:
    """Run `loop` on GPUs if there are enough, or else on CPUs. Returns what rank 0 returned."""
    resources = ray.cluster_resources()
    use_gpu = gpus and resources.get("GPU", 0) >= workers
    if not use_gpu and (cpus := resources.get("CPU", 0)) <= workers:
        sys.exit(f"error: {workers} workers would leave none of {cpus:.0f} CPUs for Ray Data")
    with tempfile.TemporaryDirectory() as temporary:
        result: Any = TorchTrainer(
            loop,
            scaling_config=ScalingConfig(num_workers=workers, use_gpu=use_gpu),
            run_config=RunConfig(
                name=name,  # A job with the name and storage of an earlier one gets its checkpoint.
                storage_path=storage or temporary,
                failure_config=FailureConfig(max_failures=max_failures),
            ),
            **trainer_options,
        ).fit()
    return result.return_value
