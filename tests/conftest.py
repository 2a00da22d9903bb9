import os
import uuid

import pytest
import ray
from local_ray import local_ray, no_cloud_probe

from ray_equal_split.split.consumer import start
from tests.shared_process import Host, Starter


def pytest_collection_modifyitems(items):
    for item in items:
        if "cluster" in item.fixturenames:
            item.add_marker("cluster")
        if "run_example" in item.fixturenames:
            item.add_marker("job")


@pytest.fixture(scope="session", autouse=True)
def offline():
    """Ray starts a cluster by itself if a test uses it without `cluster`. That must not probe."""
    os.environ["RAY_EQUAL_SPLIT_CACHE"] = "off"  # In the cluster, which inherits this.
    with no_cloud_probe():
        yield


@pytest.fixture(autouse=True)
def own_index_cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.getbasetemp() / "caches" / uuid.uuid4().hex
    monkeypatch.setenv("RAY_EQUAL_SPLIT_CACHE", str(folder))


@pytest.fixture(scope="session")
def cluster():
    """One local Ray cluster for every test that needs one. Its object store is small on purpose."""
    # Idle workers stay, since a new one spends seconds on its imports.
    keep_workers = {"idle_worker_killing_time_threshold_ms": 600_000}
    # Where Ray sees this, it raises in places at which it has a fallback for its users.
    os.environ.pop("PYTEST_CURRENT_TEST", None)
    with local_ray(num_cpus=8, object_store_memory=300 * 2**20, _system_config=keep_workers):
        yield


@pytest.fixture(scope="session")
def host(cluster):
    return Host.remote()


@pytest.fixture(autouse=True)
def shared_coordinator_process(request, monkeypatch):
    if "cluster" not in request.fixturenames or request.node.get_closest_marker("own_process"):
        yield
        return
    starter = Starter(request.getfixturevalue("host"))
    monkeypatch.setattr(start, "_CoordinatorActor", starter)
    yield
    ray.get(starter.host.end.remote(starter.keys))
