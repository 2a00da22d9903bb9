"""Bad options are refused at the call."""

from types import SimpleNamespace

import pytest
import ray

from ray_equal_split import EqualSplitConfig, streaming_split
from ray_equal_split._ray.fit import newer_attribute, replace_attribute
from ray_equal_split.split.options import SplitOptions


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n": 0}, "n must be at least 1, not 0"),
        ({"n": 2.0}, "n must be an integer"),
        ({"n": True}, "n must be an integer"),
        ({"locality_hints": ["a"]}, "locality_hints has 1 node ids for n=4"),
        ({"locality_hints": "abcd"}, "list of node ids"),
        ({"locality_hints": [["a"]] * 4}, "locality_hints must be node ids"),
        ({"locality_hints": 4}, "locality_hints must be a list"),
        ({"remainder": "keep"}, "remainder must be.*'keep'"),
        ({"padding_column": "pad"}, 'remainder="pad"'),
        ({"padding_column": True, "remainder": "pad"}, "padding_column must be a name"),
        ({"multiple_of": 0}, "multiple_of must be at least 1"),
        ({"replicas": 3}, "n=4 must be a multiple of replicas=3"),
        ({"rows_per_split": 0}, "rows_per_split must be at least 1"),
        ({"rows_per_split": 10, "multiple_of": 4}, "rows_per_split=10.*multiple_of=4"),
        ({"max_lag_bytes": -1}, "max_lag_bytes must be at least 1"),
        ({"deterministic": "no"}, "deterministic must be True or False"),
        ({"equal": False, "remainder": "pad"}, "remainder='pad' needs equal splits"),
        ({"equal": False, "multiple_of": 2}, "multiple_of=2 needs equal splits"),
        ({"equal": False, "replicas": 2}, "replicas=2 needs equal splits"),
        ({"equal": False, "rows_per_split": 2}, "rows_per_split=2 needs equal splits"),
        ({"equal": False, "deterministic": True}, "deterministic=True needs equal splits"),
        ({"equal": False, "interleave": True}, "interleave=True needs equal splits"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        SplitOptions(**{"n": 4} | options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"remaindr": "pad"}, "unknown options.*remaindr"),
        ({"locality_hints": ["a"]}, "unknown options.*locality_hints"),
        ({"per_dataset": {"val": {"multiple_of": 0}}}, "multiple_of must be at least 1"),
        ({"datasets_to_split": ["train"], "per_dataset": {"val": {}}}, "per_dataset names.*val"),
        ({"dataset_checkpoint_configs": {"train": object()}}, "dataset_checkpoint_configs"),
    ],
)
def test_a_bad_config_is_refused_when_it_is_made(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        EqualSplitConfig(**options)


def test_streaming_split_checks_at_the_call(cluster):
    with pytest.raises(ValueError, match="n must be at least 1"):
        streaming_split(ray.data.range(4), 0)
    with pytest.raises(ValueError, match="locality_hints"):
        streaming_split(ray.data.range(4), 2, locality_hints=[])
    with pytest.raises(TypeError, match=r"ray\.data\.Dataset, not a list"):
        streaming_split([1, 2], 2)


def test_a_ray_that_does_not_fit_says_so(cluster, monkeypatch):
    ds = ray.data.range(4)
    monkeypatch.delattr(ray.data.Dataset, "_create_executor")
    with pytest.raises(RuntimeError, match=f"internals of Ray {ray.__version__}.*_create_executor"):
        streaming_split(ds, 2)


def test_a_private_attribute_that_has_gone_is_not_silently_set():
    with pytest.raises(RuntimeError, match=r"internals of Ray.*_execution_idx"):
        replace_attribute(SimpleNamespace(), "_execution_idx", 1)


def test_only_an_older_ray_may_lack_a_newer_attribute(monkeypatch):
    monkeypatch.setattr(ray, "__version__", "2.56.1")
    assert newer_attribute(SimpleNamespace(), "_block_ref_counter") is None
    monkeypatch.setattr(ray, "__version__", "2.100.0")
    with pytest.raises(RuntimeError, match=r"internals of Ray 2\.100.*_block_ref_counter"):
        newer_attribute(SimpleNamespace(), "_block_ref_counter")
