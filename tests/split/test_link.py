"""A split's connection, where only timing would bring a case about. No cluster."""

from concurrent.futures import Future
from types import SimpleNamespace

import pytest
import ray
from ray.exceptions import RayActorError

from ray_equal_split import SplitError
from ray_equal_split._ray import monitoring
from ray_equal_split.split.consumer import link
from ray_equal_split.split.coordinator.actor import Coordinator
from ray_equal_split.split.options import SplitOptions


def test_a_coordinator_that_dies_of_a_shutdown_is_not_blamed(monkeypatch):
    def shut_down_while_waiting():
        monkeypatch.setattr(ray._private.worker.global_worker, "node", "another")
        (answer := Future()).set_exception(RayActorError())
        return answer

    monkeypatch.setattr(link, "is_driver", lambda: True)
    method = SimpleNamespace(remote=lambda: SimpleNamespace(future=shut_down_while_waiting))
    split = link.Link(SimpleNamespace(stats=method), 0, SplitOptions(1))
    with pytest.raises(SplitError, match=r"ended with ray\.shutdown"):
        split.call(Coordinator.stats)


def test_a_loop_that_is_open_at_exit_needs_none_of_the_cleared_globals(monkeypatch):
    split = link.Link(None, 0, SplitOptions(1))
    monkeypatch.setattr(monitoring, "this_worker", None)
    assert split.connected
