"""Keeps some entries of a collated batch on the host when the batch moves to a device.

A model reads scalars such as `max_length_q` on the host, in every layer. If they were on a GPU,
each read would wait for the device, so we never move them. An attention mask that is not a tensor
would make Ray move nothing at all, so it is taken out too, and moved by itself.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from .names import ATTENTION_MASK

HOST_SCALARS = ("use_cache", "max_length_q", "max_length_k")


class WithAside(dict[str, Any]):
    """A batch with some entries that can be looked up, but that `model(**batch)` leaves out."""

    def __init__(self, entries: Any = (), aside: frozenset[str] = frozenset()) -> None:
        super().__init__(entries)
        self.aside = aside

    def __iter__(self) -> Iterator[str]:
        return (name for name, _ in self.items() if name not in self.aside)

    def keys(self) -> Any:
        return dict.fromkeys(self).keys()

    def __or__(self, other: Any) -> Any:
        return WithAside([*self.items(), *other.items()], self.aside)


def is_packed(batch: Any) -> bool:
    """Whether it is a batch of `PackedCollator`'s in which a row may hold several sequences."""
    if not (isinstance(batch, dict) and "use_cache" in batch):
        return False
    return "max_length_q" in batch or "seq_starts" in batch


def split_off_scalars(batch: Any) -> tuple[Any, Callable[[Any], Any]]:
    """The batch without them, and a function that puts them back. Any other batch is unchanged."""
    if isinstance(batch, WithAside):
        rest, back = split_off_scalars(dict(batch.items()))
        return rest, lambda moved: WithAside(back(moved), batch.aside)
    if not is_packed(batch):
        return batch, lambda rest: rest
    names = list(batch)
    aside = {name: batch[name] for name in HOST_SCALARS if name in batch}
    if ATTENTION_MASK in batch and not hasattr(batch[ATTENTION_MASK], "dtype"):
        aside[ATTENTION_MASK] = batch[ATTENTION_MASK]

    def put_back(rest: Mapping[str, Any]) -> dict[str, Any]:
        whole = {name: aside[name] if name in aside else rest[name] for name in names}
        if ATTENTION_MASK in aside:
            whole[ATTENTION_MASK] = whole[ATTENTION_MASK].to(rest["input_ids"].device)
        return whole

    return {name: batch[name] for name in names if name not in aside}, put_back
