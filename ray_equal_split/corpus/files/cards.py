"""Which files a dataset card from the Hugging Face Hub names for training. Pure.

The front matter of its README lists configurations, and for each one the files of its splits.
"""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import yaml
from fsspec.utils import glob_translate

from .folders import naming

CARD, MOST_CARD_BYTES = "README.md", 16 << 20
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\r?\n(.*?)^---", re.S | re.M)

Splits = dict[str, list[str]]  # The files of each split.


class CardChoice(NamedTuple):
    """The files that a card leaves to be read."""

    files: list[str]
    is_one_split: bool  # Otherwise it names only their folder, and their names must tell.


class _Config(NamedTuple):
    splits: Splits
    is_default: bool
    names_splits: bool


def training_files(card: str, folder: str, paths: Sequence[str]) -> CardChoice | None:
    """Those of the `paths` that `datasets.load_dataset` would train on. None if it names none.

    A configuration counts only if some of its files are there, since people download parts.
    """
    front = _FRONT_MATTER.match(card)
    if not (front and re.search(r"^configs:", front[1], re.M)):
        return None
    try:
        listed = yaml.safe_load(front[1])["configs"] or ()
        configs = {str(each["config_name"]): _config(each, paths) for each in listed}
    except (yaml.YAMLError, RecursionError, ValueError, TypeError, LookupError) as error:
        raise ValueError(
            f"{folder}/{CARD} says which files are for training, but its configs cannot be read "
            f"({error!r:.200}). Correct it, or name the files with a glob or a list"
        ) from None
    if not (present := {name: config for name, config in configs.items() if config.splits}):
        return None
    chosen = {name: config for name, config in present.items() if config.is_default} or present
    options = {
        name if split == "train" else f"{name}, split {split}": (files, config.names_splits)
        for name, config in chosen.items()
        for split, files in config.splits.items()
        if split == "train" or "train" not in config.splits
    }
    if len(options) == 1:
        return CardChoice(*options.popitem()[1])
    shown = [f"for {n!r} pass {naming(folder, o[0], paths)}" for n, o in list(options.items())[:40]]
    more = f"; and {len(options) - len(shown):,} more" if len(options) > len(shown) else ""
    raise ValueError(
        f"the dataset card in {folder} has no default configuration with a split 'train', so name "
        f"the files to read: {'; '.join(shown)}{more}"
    )


def _config(given: dict[str, Any], paths: Sequence[str]) -> _Config:
    base = f"{given['data_dir'].strip('/')}/" if given.get("data_dir") else ""
    files = given.get("data_files") or "**"
    if isinstance(files, list) and isinstance(files[0], dict):
        files = {each["split"]: each["path"] for each in files}
    splits = {}
    for split, patterns in (files if isinstance(files, dict) else {"train": files}).items():
        globs = [patterns] if isinstance(patterns, str) else patterns
        whole = (re.sub(r"(?<![^/])\./", "", base + each) for each in globs)
        if found := list(filter(re.compile("|".join(map(glob_translate, whole))).match, paths)):
            splits[str(split)] = found
    is_default = given["config_name"] == "default" or bool(given.get("default"))
    return _Config(splits, is_default, bool(given.get("data_files")))
