"""The names, arguments and attributes that a released manual has shown.

`names.json` has the parameters of each callable, with "*" before those that are keyword-only, and
the attributes of each class. Add to it at a release. Remove from it only with an upgrade step in
CHANGELOG.md.
"""

import inspect
import json
import pkgutil
import re
from pathlib import Path

import pytest

from docs.api_page import NAMES

PINNED = json.loads(Path(__file__).with_name("names.json").read_text())


def attributes_of(kind):
    """Also those that only an instance has."""
    names = set(dir(kind))
    for base in (base for base in kind.__mro__ if base.__module__.startswith("ray_equal_split")):
        names |= {
            *inspect.get_annotations(base),
            *re.findall(r"self\.(\w+)", inspect.getsource(base)),
        }
    return names


@pytest.mark.parametrize("name", PINNED["parameters"])
def test_a_documented_call_still_binds(name):
    signature = inspect.signature(pkgutil.resolve_name(name))
    positional, _, keywords = (part.split() for part in PINNED["parameters"][name].partition("*"))
    now = [n for n, p in signature.parameters.items() if p.kind is p.POSITIONAL_OR_KEYWORD]
    assert now[: len(positional)] == positional
    assert set(keywords) <= set(signature.parameters)
    signature.bind(**dict.fromkeys(positional + keywords))  # No new argument is required.


@pytest.mark.parametrize("name", PINNED["attributes"])
def test_a_documented_attribute_still_exists(name):
    assert set(PINNED["attributes"][name].split()) <= attributes_of(pkgutil.resolve_name(name))


def test_every_name_on_the_api_page_is_pinned():
    assert set(NAMES) <= {*PINNED["parameters"], *PINNED["attributes"]}
