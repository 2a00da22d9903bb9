"""What commit fbfdd3e released. Never regenerate the JSON or the folder of files beside it."""

import hashlib
import json
from pathlib import Path

import pytest
from byte_tokenizer import byte_tokenizer

from ray_equal_split import Packer, StateError, pack, read_corpus
from ray_equal_split.text import ExampleTokenizer, tokenize
from tests.corpus.files import corpus_of, ids_of
from tests.helpers import flat, load, record, splits_of
from tests.text.scoring import table_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

FOLDER = Path(__file__).with_name("fbfdd3e")
RELEASE = json.loads(FOLDER.with_suffix(".json").read_text())
TOKENIZER = byte_tokenizer()


def digest(value):
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def paths(files):
    return {name: FOLDER / name for name in files}


def dataset(files, options, text=None, max_length=None):
    ds = read_corpus(paths(files), **options)
    ds = ds if text is None else tokenize(ds, TOKENIZER, keep=["id"], **text)
    return ds if max_length is None else pack(ds, max_length, window=40)


def two_epochs(splits):
    """The ids in each batch of the rest of this epoch, and of the next."""
    epochs = [record(splits, 4)[0] for _ in range(2)]
    return [[[row["id"] for row in batch] for batch in step] for e in epochs for step in e]


@pytest.mark.parametrize("case", RELEASE["orders"], ids=lambda case: "+".join(case["files"]))
def test_a_saved_corpus_has_the_same_order(case):
    corpus = corpus_of(paths(case["files"]), **case["options"])
    resumed = corpus.resumed(case["stream"], 0, 0, remix=False, check=True)
    assert digest([ids_of(resumed, 0), ids_of(resumed, 2)]) == case["digest"]


@pytest.mark.parametrize("case", RELEASE["tokens"], ids=lambda case: "+".join(case["example"]))
def test_an_example_has_the_same_tokens_and_packs(case):
    tokens = ExampleTokenizer(TOKENIZER, join_prompt=True)(table_of(*[case["example"]] * 3))
    assert digest([tokens.to_pylist(), Packer(700)(tokens).to_pylist()]) == case["digest"]


@pytest.mark.parametrize("name", RELEASE["states"])
def test_a_version_2_state_gives_the_same_batches(name, cluster):
    case = RELEASE["states"][name]
    splits = splits_of(dataset(**case["dataset"]), 2)
    for split in splits:
        split.load_state_dict(case["state"], remix=case["remix"])
    later = splits[0].state_dict()
    assert digest(two_epochs(splits)) == case["digest"]
    assert digest(two_epochs(splits_of(dataset(**case["dataset"]), 2, later))) == case["digest"]


def test_a_state_whose_tokens_were_corrected_says_so_and_goes_on_by_a_remix(cluster):
    case = RELEASE["corrected"]
    with pytest.raises(StateError, match=r"corrected the tokens.*remix=True"):
        record(splits_of(dataset(**case["dataset"]), 2, case["state"]), 4)
    splits = splits_of(dataset(**case["dataset"]), 2)
    with pytest.warns(UserWarning, match="skips the unread part"):
        load(splits, case["state"], remix=True)
    assert flat(two_epochs(splits))
