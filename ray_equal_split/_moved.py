"""Keeps released import paths working after their code has moved or been renamed."""

import functools
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, TypeVar, cast

from ._lazy import lazy_names

F = TypeVar("F", bound=Callable[..., Any])

# For each released module: the modules that hold its names now, and `old=new` where one changed.
_MOVED = {
    "packing.balance": {"packing.planning.balance": "BREAK_EVEN cost idle_share round_up"},
    "packing.columns": {
        "_common.arrow": "is_list as_lists lengths_of values_of",
        "_common.names": "SEQ_LENGTHS SEQ_ALIGN LABELS IGNORED",
        "packing.arrow.columns": "tokens_of check_present check_unpacked check_no_null",
    },
    "packing.files": {"cli.files": "Tokenizer FORMATS BATCH_ROWS find_files read_lengths"},
    "packing.gather": {"packing.arrow.gather": "gather", "_common.arrow": "whole"},
    "packing.kernels": {
        "packing.planning.kernels": "intrinsic kernel counting_sort fill_packs copy_runs"
    },
    "packing.packer": {"packing.arrow": "Packer", "packing.arrow.sequences": "MAX_WINDOW_TOKENS"},
    "packing.plan": {"packing.planning.plan": "MAX_EXACT_ROOM PackPlan plan_packs"},
    "packing.runs": {"_common.runs": "offsets_of ranges"},
    "packing.tally": {"packing.totals": "Tally=Totals"},
    "packing.window": {"packing.planning.window": "Layout=WindowPlan lay_out cut"},
    "split.alerts": {"split.coordinator.alerts": "Alerts"},
    "split.batching": {"split.consumer.shuffle": "shuffle", "_ray": "rebatch"},
    "split.epoch": {"split.coordinator.run": "Epoch=LiveRun"},
    "split.fingerprint": {"split.coordinator.tracking": "Fingerprint hash_rows=hash_block"},
    "split.iterator": {"split.consumer": "streaming_split SplitIterator"},
    "split.ledger": {"split.dealing": "Ledger=History"},
    "split.link": {"split.consumer.link": "NOT_FOR_WORKERS Link warn"},
    "split.position": {"split.dealing.position": "Position pop_rows"},
    "split.prefetch": {"split.consumer.prefetch": "ahead mapped"},
    "split.queues": {"split.coordinator.queues": "MOST_SPANS Budget EqualQueues SharedQueue"},
    "split.reading": {"split.consumer.reading": "Batching Tally=Usage Reading=LoopReader"},
    "split.schedule": {"split.coordinator.lifecycle": "Seat=SplitStatus Schedule=Lifecycle"},
    "split.source": {"split.coordinator.dataset": "Source=SplitDataset"},
    "split.state": {"split.resume.state": "VERSION State"},
    "split.streams": {
        "split.coordinator.pipeline": "open_stream Stream Pipeline",
        "split.coordinator.threads": "in_thread",
    },
}


class _MovedModules:
    """An import hook. Python asks it last, so only about modules that have no file."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        package, _, rest = name.partition(".")
        loader: Any = self
        return ModuleSpec(name, loader) if package == __package__ and rest in _MOVED else None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        homes = {}
        for path, names in _MOVED[module.__name__.partition(".")[2]].items():
            for old, _, new in (name.partition("=") for name in names.split()):
                homes[old] = f"{path}:{new}"
        vars(module).update(__all__=list(homes), __getattr__=lazy_names(module.__name__, homes))


def keep_old_paths() -> None:
    sys.meta_path.append(_MovedModules())


def renamed_arguments(**new_names: str) -> Callable[[F], F]:
    """Lets a function take keywords by their released names too."""

    def decorate(function: F) -> F:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            return function(*args, **{new_names.get(k, k): value for k, value in kwargs.items()})

        return cast(F, call)

    return decorate
