"""A Ray release that has moved a private name gives a clear error, or only costs us some advice."""

import ast
import builtins
import importlib
import inspect
import re
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
from ray.data import Dataset

from ray_equal_split import _ray, pack, read_corpus, streaming_split
from ray_equal_split._ray import fit
from tests.corpus.files import write_source
from tests.helpers import distinct, flat, ids, in_coordinator, numbered

PACKAGE = Path(_ray.__file__).parents[1]
PRIVATE = re.compile(r"\._|internal_kv|generated")


def private_imports(path):
    """The top-level function or None, the module and the name of each import of a private name."""
    for top in ast.parse(path.read_text()).body:
        for node in ast.walk(top):
            if isinstance(node, ast.ImportFrom) and re.match(r"ray\b", node.module or ""):
                names = (n.name for n in node.names if PRIVATE.search(f"{node.module}.{n.name}"))
                owner = top.name if isinstance(top, ast.FunctionDef) else None
                yield from ((owner, node.module, name) for name in names)


IMPORTS = [
    (path.stem, *found)
    for path in sorted(PACKAGE.glob("_ray/*.py"))
    for found in private_imports(path)
]


def hiding(*hidden):
    """A patch under which our package, and no other, cannot import these (module, name) pairs."""
    usual = builtins.__import__

    def importer(module, globals=None, locals=None, fromlist=(), level=0):
        is_ours = (globals or {}).get("__package__") == "ray_equal_split._ray"
        if is_ours and any((module, name) in hidden for name in fromlist or ()):
            found = usual(module, globals, locals, fromlist, level)
            kept = {name: getattr(found, name) for name in fromlist if (module, name) not in hidden}
            return SimpleNamespace(__name__="gone", **kept)
        return usual(module, globals, locals, fromlist, level)

    return mock.patch.object(builtins, "__import__", importer)


@pytest.fixture(autouse=True)
def all_advice_is_on(monkeypatch):
    monkeypatch.setattr(fit, "_switched_off", set())


def test_private_names_are_imported_in_one_folder():
    elsewhere = [path for path in PACKAGE.rglob("*.py") if path.parent.name != "_ray"]
    assert len(IMPORTS) > 30 and not flat(map(private_imports, elsewhere))


@pytest.mark.parametrize(("file", "function", "module", "name"), IMPORTS)
def test_each_name_that_has_gone_is_an_error_or_one_warning(file, function, module, name):
    if name == "legacy_compat" and hasattr(Dataset, "_build_bundle_iterator"):
        pytest.skip("only an older Ray needs it")
    spec = importlib.util.find_spec(f"ray_equal_split._ray.{file}")
    with hiding((module, name)), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            spec.loader.exec_module(copy := importlib.util.module_from_spec(spec))
            work = getattr(copy, function)
            stand_ins = [mock.Mock()] * len(inspect.signature(work).parameters)
            assert [work(*stand_ins), work(*stand_ins)] == [None, None]
        except fit.Misfit as error:
            said = [str(error)]
        else:
            said = [str(warning.message) for warning in caught if warning.category is UserWarning]
    assert len(said) == 1 and re.search(f"does not fit the internals of Ray .*{name}", said[0])


@pytest.mark.own_process
@pytest.mark.filterwarnings("ignore:epoch . uses")
@pytest.mark.stress
def test_a_job_runs_without_any_advice(cluster, tmp_path):
    def take_advice_away():
        from ray_equal_split._ray import fit

        fit._switched_off.update(features)

    source = "".join(path.read_text() for path in PACKAGE.glob("_ray/*.py"))
    features = set(re.findall(r'@advice\("(.*)"\)', source))
    assert {"locality", "Ray's iteration metrics"} < features
    take_advice_away()
    packs = pack(read_corpus(write_source(tmp_path / "a", 0, 2, 100), num_cpus=1), 64)
    splits = streaming_split(packs, 2, remainder="pad", deterministic=True)
    in_coordinator(splits[0], take_advice_away)
    for _ in range(2):
        rows = flat(row["id"] for split in splits for row in split.iter_rows())
        assert set(rows) == set(range(200))
    short = streaming_split(numbered(1000).map(lambda row: row), 2, rows_per_split=5)
    in_coordinator(short[0], take_advice_away)
    assert [distinct(map(ids, short)) for _ in range(2)] == [10, 10]


@pytest.mark.own_process
def test_a_name_that_only_steering_uses_stops_no_job(cluster):
    def take_it_away():
        import ray.data._internal.actor_autoscaler as autoscaler

        del autoscaler.ActorPoolScalingRequest

    (split,) = streaming_split(numbered(20).map(lambda row: row), 1)
    in_coordinator(split, take_it_away)
    assert sorted(ids(split)) == list(range(20))
    assert len(in_coordinator(split, lambda: sys.modules[fit.__name__]._switched_off)) == 1
