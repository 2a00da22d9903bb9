import pytest
from local_ray import local_ray, no_cloud_probe


@pytest.fixture(scope="session", autouse=True)
def offline():
    """Ray starts a cluster by itself if a test uses it without `cluster`. That must not probe."""
    with no_cloud_probe():
        yield


@pytest.fixture(scope="session")
def cluster():
    """One local Ray cluster for every test that needs one. Its object store is small on purpose."""
    with local_ray(num_cpus=8, object_store_memory=300 * 2**20):
        yield
