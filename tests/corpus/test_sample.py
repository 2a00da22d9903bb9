"""How many tokens a source gives after its steps, from a sample."""

import gzip
import json

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from byte_tokenizer import byte_tokenizer

from ray_equal_split import read_corpus
from ray_equal_split.corpus.formats import text_reader
from ray_equal_split.corpus.stage import corpus_in
from ray_equal_split.corpus.tokens import sample
from ray_equal_split.text import tokenize

pytestmark = [pytest.mark.usefixtures("cluster"), pytest.mark.filterwarnings("error::UserWarning")]


@pytest.fixture(scope="module")
def documents(tmp_path_factory):
    lengths = np.random.default_rng(0).lognormal(7, 1.3, 30_000).astype(int) + 1
    table = pa.table({"id": range(30_000), "text": ["a" * length for length in lengths]})
    path = tmp_path_factory.mktemp("documents") / "a.parquet"
    pq.write_table(table, path, row_group_size=300, use_dictionary=False)
    return path, lengths


def tokens_of(keeps):
    def transform(table):
        lengths = pc.binary_length(table["text"]).to_numpy()
        offsets = np.r_[0, lengths[keeps(table["id"].to_numpy(), lengths)].cumsum()]
        return pa.table(
            {"input_ids": pa.ListArray.from_arrays(offsets, np.ones(offsets[-1], "u1"))}
        )

    return transform


@pytest.mark.parametrize("seed", range(3))
def test_a_filter_on_length_does_not_bias_it(documents, seed):
    path, lengths = documents
    longest = np.quantile(lengths, 0.985)
    transform = tokens_of(lambda _, lengths: lengths < longest)
    ds = read_corpus(path, weights={"data": 1}, transform=transform, seed=seed)
    assert corpus_in(ds).measured["data"].tokens == pytest.approx(
        lengths[lengths < longest].sum(), rel=0.02
    )


def test_shares_that_stay_in_doubt_are_counted_further(documents):
    path, lengths = documents
    sources, rare = dict.fromkeys("ab", path), tokens_of(lambda ids, _: ids % 97 == 0)
    ds = read_corpus(sources, weights=dict.fromkeys("ab", 1), transform=rare)
    found = corpus_in(ds).measured["a"]
    assert found.tokens == pytest.approx(lengths[::97].sum(), rel=0.01)


def test_it_decodes_no_file_twice(tmp_path, monkeypatch):
    lines = "".join(json.dumps({"text": f"{n} " * 9}) + "\n" for n in range(2000))
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(lines.encode()))
    opened, open_text = [], text_reader.open_text
    monkeypatch.setattr(text_reader, "open_text", lambda file: opened.append(1) or open_text(file))
    monkeypatch.setattr(sample, "on_cluster", lambda function, jobs, *_: list(map(function, jobs)))
    with pytest.warns(UserWarning, match="mixes poorly|bytes for each one"):
        corpus = read_corpus(tmp_path, weights={"data": 1}, chunk_bytes=9000, transform=lambda t: t)
    ds = tokenize(corpus, byte_tokenizer())
    assert corpus_in(ds).measured["data"].tokens == sum(len(f"{n} ") * 9 + 1 for n in range(2000))
    assert len(opened) == 2  # For the index, and for the sample.
