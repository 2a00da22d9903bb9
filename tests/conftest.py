import os

import pytest

# Ray reads this when it is imported, which the test modules do before any fixture runs.
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"


@pytest.fixture(scope="session")
def cluster():
    """One local Ray cluster for every test that needs one. Its object store is small on purpose."""
    from local_ray import local_ray

    with local_ray(num_cpus=8, object_store_memory=300 * 2**20):
        yield
