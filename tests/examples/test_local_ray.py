"""The cluster that tests, examples and benchmarks start keeps to this machine."""

import os

import psutil
import ray


def test_every_ray_process_has_the_file_that_prevents_the_probe(cluster):
    children = [c for c in psutil.Process().children() if c.status() != psutil.STATUS_ZOMBIE]
    servers = [child for child in children if "/ray/" in " ".join(child.cmdline())]
    assert any("dashboard.py" in " ".join(server.cmdline()) for server in servers)  # It probes.
    for server in servers:
        assert os.path.exists(f"{server.environ()['HOME']}/ray_bootstrap_config.yaml")
    assert {node["NodeManagerAddress"] for node in ray.nodes()} <= {"127.0.0.1", "::1"}
