"""What commit 32d2496 released. Never regenerate the JSON or the folder of files beside it."""

import json
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from byte_tokenizer import byte_tokenizer

from ray_equal_split import Packer, Source, pack, read_corpus
from ray_equal_split.text import ExampleTokenizer, tokenize
from tests.corpus.files import corpus_of, rows_of, tokenized
from tests.helpers import record, splits_of
from tests.released.test_fbfdd3e import digest
from tests.text.test_stored_tokens import other_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

FOLDER = Path(__file__).with_name("32d2496")
RELEASE = json.loads(FOLDER.with_suffix(".json").read_text())
TOKENIZER = byte_tokenizer()


def sources(files):
    return {name: Source(FOLDER / name, **options) for name, options in files.items()}


def order_of(files, options, text=None):
    corpus = corpus_of(sources(files), **options)
    corpus = corpus if text is None else tokenized(corpus, TOKENIZER, **text)
    return digest([rows_of(corpus, 0), rows_of(corpus, 2)])


def dataset(files, options, text=None, packing=None):
    ds = read_corpus(sources(files), **options)
    ds = ds if text is None else tokenize(ds, TOKENIZER, **text)
    return ds if packing is None else pack(ds, **packing)


def two_epochs(splits):
    """The batches of the rest of this epoch, and of the next."""
    return digest([record(splits, 2)[0] for _ in range(2)])


def shared_packs(options):
    pairs = pq.read_table(FOLDER / "pairs.parquet")
    packs = Packer(**options)(ExampleTokenizer(TOKENIZER)(pairs))
    return digest([packs.column_names, packs.to_pylist()])


@pytest.mark.parametrize("name", RELEASE["orders"])
def test_a_new_corpus_has_the_same_order(name):
    case = RELEASE["orders"][name]
    assert order_of(**case["corpus"]) == case["digest"]


@pytest.mark.parametrize("name", RELEASE["states"])
def test_a_state_gives_the_same_batches(name, cluster):
    case = RELEASE["states"][name]
    splits = splits_of(dataset(**case["dataset"]), 2, case["state"])
    later = splits[0].state_dict()
    assert two_epochs(splits) == case["digest"]
    assert two_epochs(splits_of(dataset(**case["dataset"]), 2, later)) == case["digest"]


@pytest.mark.parametrize(
    ("name", "shown", "added"),
    [
        ("a folder with a test file", r"saved job's files are .*splits/\*\*/\*", "files"),
        ("a column that is left over", r"ignore=\['images'\]", {"text": {"ignore": ["images"]}}),
        ("weights of bytes", 'unit="bytes"', {"options": {"unit": "bytes"}}),
    ],
)
def test_a_state_over_refused_input_goes_on_with_the_argument_shown(name, shown, added, cluster):
    case = RELEASE["refused"][name]
    given = case["dataset"]
    with pytest.raises(ValueError, match=shown):
        splits_of(dataset(**given), 2, case["state"])
    if added == "files":
        ds = read_corpus({"splits": f"{FOLDER}/splits/**/*"}, **given["options"])
    else:
        ds = dataset(**given | {key: given[key] | more for key, more in added.items()})
    assert two_epochs(splits_of(ds, 2, case["state"])) == case["digest"]


@pytest.mark.parametrize("case", RELEASE["packs"], ids=lambda case: str(case["options"]))
def test_packs_share_the_same_prefixes(case):
    assert shared_packs(case["options"]) == case["digest"]


def test_stored_tokens_still_name_their_tokenizer():
    stored = pq.read_table(FOLDER / "marked.parquet")
    assert ExampleTokenizer(TOKENIZER)(stored)["labels"] == stored["labels"]
    with pytest.raises(ValueError, match="made by the tokenizer"):
        ExampleTokenizer(other_tokenizer())(stored)
