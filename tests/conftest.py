import gc
import os
import uuid
import warnings

import pytest
import ray
from local_ray import local_ray, no_cloud_probe

from ray_equal_split.split.consumer import start
from tests.helpers import CPUS
from tests.shared_process import Host, Starter

# What Ray is told for the tests' cluster. None of it changes a result.
QUICK_RAY = {
    "RAY_DATA_PARQUET_FOOTER_NUM_ACTORS": "1",  # Its Parquet reader starts eight in every run.
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.1",  # Every report waits for the next check.
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # One more process in every job.
    "RAY_LOG_MONITOR_MANY_FILES_THRESHOLD": "1",  # It then looks for new logs less often.
}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "cluster" in item.fixturenames:
            item.add_marker("cluster")
            item.add_marker(pytest.mark.xdist_group("cluster"))  # So there is one cluster.
        if "run_example" in item.fixturenames:
            item.add_marker("job")
    # The splitter's tests leave a core free, so they run first, beside those without a cluster.
    items.sort(key=lambda item: item.path.parent.name != "split")


def pytest_collection_finish():
    """Imports have made a million objects by now, which every garbage collection would visit."""
    gc.freeze()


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
    os.environ.update(QUICK_RAY)
    # Where Ray sees this, it raises in places at which it has a fallback for its users.
    os.environ.pop("PYTEST_CURRENT_TEST", None)
    with local_ray(num_cpus=CPUS, object_store_memory=300 * 2**20, _system_config=keep_workers):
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


class Warned:
    """The package's warnings so far."""

    def __init__(self, caught):
        self._caught, self.clear = caught, caught.clear

    @property
    def messages(self):
        return [
            str(w.message)
            for w in self._caught
            if w.category is UserWarning and "ray_equal_split" in w.filename
        ]

    @property
    def text(self):
        return "\n".join(self.messages)


@pytest.fixture
def warned():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield Warned(caught)
