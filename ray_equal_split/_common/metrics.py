"""Metrics for Prometheus. docs/monitoring.md lists them."""

import functools

from ray.util.metrics import Counter, Gauge


@functools.cache  # Ray forgets a metric whose object is gone.
def _metric(kind: type, name: str, about: str, tags: tuple[str, ...]) -> Counter | Gauge:
    return kind(f"equal_split_{name}", about, tag_keys=tags)


def count(name: str, about: str, more: float, **tags: str) -> None:
    if more > 0:
        _metric(Counter, name, about, tuple(tags)).inc(more, tags)  # type: ignore[union-attr]


def gauge(name: str, about: str, value: float, **tags: str) -> None:
    _metric(Gauge, name, about, tuple(tags)).set(value, tags)  # type: ignore[union-attr]
