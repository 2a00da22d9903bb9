"""Megatron's files and flat tokens give their documents, and a file that is wrong says so."""

import gzip
import os
import pickle
import shutil
import struct
from itertools import accumulate, pairwise

import numpy as np
import pytest
from byte_tokenizer import byte_tokenizer
from datatrove.data import Document
from datatrove.pipeline.tokens import DocumentTokenizer, MegatronDocumentTokenizer

from ray_equal_split import Source
from ray_equal_split.corpus.chunk.making import make_chunk
from ray_equal_split.corpus.formats import indexed_tokens, limits
from tests.corpus.files import chunks_of, corpus_of, rows_of
from tests.corpus.token_files import (
    END,
    CountingStore,
    documents,
    flat,
    number_of,
    write_flat,
    write_llm_c,
    write_megatron,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*(mixes poorly|bytes for each one)")

DOCS = documents(600)


def npy(path, docs):
    np.save(path, flat(docs, "<u4"))
    return path


LAYOUTS = {
    "megatron": lambda at, docs: write_megatron(at / "a", docs),
    "megatron, sentences": lambda at, docs: write_megatron(at / "a", docs, "<i4", 7, modes=True),
    "nanoGPT": lambda at, docs: Source(
        write_flat(at / "a.bin", docs), dtype="uint16", end_token=END
    ),
    "Dolma": lambda at, docs: Source(
        write_flat(at / "a.npy", docs, "<u4").parent, dtype=np.uint32, end_token=END
    ),
    "NumPy": lambda at, docs: Source(npy(at / "a.npy", docs), end_token=END),
    "llm.c": lambda at, docs: Source(write_llm_c(at / "a.bin", docs), end_token=END),
    "llm.c, wide": lambda at, docs: Source(write_llm_c(at / "a.bin", docs, "<u4"), end_token=END),
}


def tokens_of(source, **options):
    return [row["input_ids"] for row in rows_of(corpus_of(source, **{"shuffle": False} | options))]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("chunk_bytes", [3000, 2**27])
def test_each_layout_gives_its_documents(tmp_path, layout, chunk_bytes, monkeypatch):
    monkeypatch.setattr(indexed_tokens, "_SLAB", 250)
    source = LAYOUTS[layout](tmp_path, DOCS)
    assert tokens_of(source, chunk_bytes=chunk_bytes) == DOCS

    corpus = pickle.loads(pickle.dumps(corpus_of(source, chunk_bytes=chunk_bytes, provenance=True)))
    assert corpus.first_era.sizes["data"].tokens == sum(map(len, DOCS))
    rows = rows_of(corpus)
    assert [row["input_ids"] for row in rows] == [DOCS[row["source_row"]] for row in rows] != DOCS
    assert sorted(map(number_of, rows)) == list(range(len(DOCS)))
    last = corpus.count_chunks(0, 0) - 1
    assert chunks_of(corpus, 0, last) == chunks_of(corpus)[-1:]


@pytest.mark.parametrize("writer", [DocumentTokenizer, MegatronDocumentTokenizer])
def test_the_files_that_datatrove_writes(tmp_path, writer):
    tokenizer = byte_tokenizer()
    tokenizer.backend_tokenizer.save(path := str(tmp_path / "tokenizer.json"))
    texts = [f"Document {number}" + " ä" * (number % 9) for number in range(300)]
    order = {"shuffle_documents": False} if writer is DocumentTokenizer else {}
    step = writer(
        output_folder=str(tmp_path / "out"),
        tokenizer_name_or_path=path,
        eos_token=tokenizer.eos_token,
        **order,
    )
    step.run(Document(text, str(number)) for number, text in enumerate(texts))
    found = tokens_of(tmp_path / "out", chunk_bytes=2000)
    assert tokenizer.batch_decode(found) == [text + tokenizer.eos_token for text in texts]

    (tokens,) = (path for path in (tmp_path / "out").iterdir() if path.suffix in (".ds", ".bin"))
    os.truncate(tokens, tokens.stat().st_size - 2)
    with pytest.raises(ValueError, match=f"does not fit .*{tokens.name}"):
        corpus_of(tmp_path / "out")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "name", ["a.b", "a.b.bin", "a.b.idx", "", "*", "*.idx", ("a.b.bin", "a.b.idx")]
)
def test_megatron_is_named_by_either_file_their_prefix_or_their_folder(tmp_path, name):
    write_megatron(tmp_path / "a.b", DOCS)
    paths = [tmp_path / each for each in name] if isinstance(name, tuple) else tmp_path / name
    assert tokens_of(paths) == tokens_of(Source(paths, format="megatron")) == DOCS


def test_a_folder_with_tokens_and_tables_is_refused_unless_the_format_is_named(tmp_path):
    write_megatron(tmp_path / "a", DOCS)
    (tmp_path / "raw.jsonl").write_text('{"input_ids": [7]}')
    with pytest.raises(ValueError, match=r"a\.bin beside raw\.jsonl"):
        tokens_of(tmp_path)
    assert tokens_of(Source(tmp_path, format="megatron")) == DOCS


def test_empty_documents_and_a_last_one_with_no_end_are_kept(tmp_path):
    docs = [[], [5, END], [END], [], [6, 7], []]
    assert tokens_of(write_megatron(tmp_path / "a", docs)) == docs
    source = Source(write_flat(tmp_path / "b", docs), dtype="uint16", end_token=END)
    assert tokens_of(source) == [[5, END], [END], [6, 7]]


def test_a_document_may_span_many_pieces(tmp_path):
    docs = [[9] * 5000 + [END], *DOCS[:50], [9] * 3000]
    source = Source(write_flat(tmp_path / "a", docs), dtype="uint16", end_token=END)
    assert tokens_of(source, chunk_bytes=1000) == docs


def overwrite(path, offset, content):
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(content)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda at: os.truncate(at / "a.bin", 5000), "a.idx does not fit .*a.bin"),
        (lambda at: os.truncate(at / "a.bin", 500_000), "a.idx does not fit .*a.bin"),
        (lambda at: os.truncate(at / "a.idx", 5000), "a.idx: it is cut short"),
        (lambda at: os.truncate(at / "a.idx", 20), "a.idx: it is cut short"),
        (lambda at: overwrite(at / "a.idx", 34 + 400, b"\1\1"), "lengths and offsets"),
        (lambda at: overwrite(at / "a.idx", 34 + 12 * 600 + 80, b"\1\1"), "impossible bounds"),
        (lambda at: overwrite(at / "a.idx", 17, b"\6"), "a.idx: it describes floats"),
        (lambda at: overwrite(at / "a.idx", 9, b"\2"), "a.idx: it has version 2"),
        (lambda at: (at / "a.idx").unlink(), r"a.idx is missing.*Source\('.*a.bin', dtype="),
        (lambda at: (at / "a.bin").unlink(), "a.bin: no such file"),
    ],
)
def test_a_megatron_pair_that_does_not_fit_is_named(tmp_path, spoil, message):
    write_megatron(tmp_path / "a", DOCS)
    corpus_of(tmp_path)  # The cache must not hide the change.
    spoil(tmp_path)
    with pytest.raises(ValueError, match=message):
        corpus_of(tmp_path)


def test_an_index_that_changes_during_a_job_is_an_error(tmp_path):
    corpus = corpus_of(write_megatron(tmp_path / "a", [[1, 2], [3]]))
    write_megatron(tmp_path / "b", [[1], [2, 3]])
    shutil.copy(tmp_path / "b.idx", tmp_path / "a.idx")
    with pytest.raises(ValueError, match=r"a.bin: the file has changed"):
        rows_of(corpus)


@pytest.mark.parametrize(
    ("write", "options", "cut", "message"),
    [
        (write_flat, {}, 0, r"Source\('.*a.bin', dtype='uint16', end_token="),
        (write_flat, {"end_token": END}, 0, "does not state its type"),
        (write_flat, {"dtype": "uint16"}, 0, "does not state where its documents end"),
        (write_llm_c, {}, 0, r"Source\('.*a.bin', end_token="),
        (write_flat, {"dtype": "uint16", "end_token": 50_300}, 0, "have no end token 50300"),
        (write_flat, {"dtype": "uint16", "end_token": 100_257}, 0, "cannot hold end_token"),
        (write_flat, {"dtype": "uint16", "end_token": END}, 1, "no whole number of uint16"),
        (write_llm_c, {"end_token": END}, 2, "cut short or has grown"),
        (write_llm_c, {"dtype": "uint32", "end_token": END}, 0, "states the type uint16"),
    ],
)
def test_flat_tokens_are_never_guessed_at(tmp_path, write, options, cut, message):
    path = write(tmp_path / "a.bin", DOCS)
    os.truncate(path, path.stat().st_size - cut)
    with pytest.raises(ValueError, match=f"a.bin: .*{message}"):
        corpus_of(Source(path, **options))


def test_an_end_token_that_stops_coming_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MOST_ROW_BYTES", 10_000)
    path = write_flat(tmp_path / "a.bin", [*DOCS, [9] * 50_000])
    with pytest.raises(ValueError, match=r"a.bin: .* have no end token 50256"):
        tokens_of(Source(path, dtype="uint16", end_token=END), chunk_bytes=20_000)


def test_wide_tokens_that_are_read_as_narrow_ones_are_refused(tmp_path):
    with pytest.raises(ValueError, match="ids of 32 bits are read as uint16"):
        corpus_of(Source(write_flat(tmp_path / "a", DOCS, "<u4"), dtype="uint16", end_token=END))


@pytest.mark.parametrize("layout", ["megatron", "nanoGPT"])
def test_the_index_reads_no_tokens_and_a_chunk_little_more_than_its_own(tmp_path, layout):
    docs, store = documents(4000, longest=1000), CountingStore()
    corpus = corpus_of(LAYOUTS[layout](tmp_path, docs), filesystem=store, chunk_bytes=2**19)
    assert store.fetched < 0.05 * 2 * sum(map(len, docs))
    for chunk in corpus.chunks(0, 0):
        store.fetched = 0
        used = 2 * len(next(make_chunk(corpus.recipe, chunk))["input_ids"].combine_chunks().values)
        assert used <= store.fetched <= 1.2 * used


@pytest.mark.parametrize(
    ("tokens", "options", "expected"),
    [
        ([1, 5, 6, 1, 7, 8], {"start_token": 1}, [[1, 5, 6], [1, 7, 8]]),
        (
            [9, 1, 5, 2, 1, 7, 1, 8],
            {"start_token": 1, "end_token": 2},
            [[9], [1, 5, 2], [1, 7], [1, 8]],
        ),
        ([1, 5, 1, 1, 7, 1], {"start_token": 1, "end_token": 1}, [[1, 5, 1], [1, 7, 1]]),
    ],
)
def test_a_document_keeps_its_start_token(tokens, options, expected, tmp_path):
    path = write_flat(tmp_path / "a.bin", [tokens] * 400)
    found = tokens_of(Source(path, dtype="uint16", **options), chunk_bytes=300)
    assert flat(found).tolist() == tokens * 400
    assert found[: len(expected) - 1] == expected[:-1] and found[-1] == expected[-1]
    assert found == tokens_of(Source(path, dtype="uint16", **options))


@pytest.mark.parametrize("option", ["start_token", "end_token"])
def test_llama_3_in_the_layout_of_llm_c_begins_each_document_with_its_token(option, tmp_path):
    docs = [[128_000, 5, 6], [128_000, 7, 8]]
    path = write_llm_c(tmp_path / "a.bin", docs, "<u4")
    assert tokens_of(Source(path, **{option: 128_000})) == docs


@pytest.mark.parametrize("options", [{}, {"dtype": "uint16", "end_token": END}])
def test_dolmas_bounds_are_used(options, tmp_path):
    docs = [doc[:-1] if number % 50 == 7 else doc for number, doc in enumerate(DOCS)]
    write_flat(tmp_path / "part-0.npy", docs)
    edges = pairwise(accumulate(map(len, docs), initial=0))
    rows = "".join(f"{start},{stop},id,path,1\n" for start, stop in edges)
    (tmp_path / "part-0.csv.gz").write_bytes(gzip.compress(rows.encode()))
    for chunk_bytes in (3000, 3000, 1 << 20):  # The second index comes from the cache.
        assert tokens_of(Source(tmp_path, **options), chunk_bytes=chunk_bytes) == docs


def test_labels_and_masks_in_a_second_file_are_used(tmp_path):
    labels = [[-100, -100, *doc[2:]] for doc in DOCS]
    for name in ("neox", "olmo"):
        (tmp_path / name).mkdir()
    write_megatron(tmp_path / "neox/a_messages_document", DOCS)
    write_megatron(tmp_path / "neox/a_messages_label_document", labels, "<i4")
    write_flat(tmp_path / "olmo/token_ids_part_0.npy", DOCS)
    (flat(labels, "<i4") != -100).tofile(tmp_path / "olmo/labels_mask_part_0.npy")
    olmo = Source(tmp_path / "olmo", dtype="uint16", end_token=END)
    for source in (tmp_path / "neox", tmp_path / "neox/a_messages_document", olmo):
        rows = rows_of(corpus_of(source, shuffle=False, chunk_bytes=9000))
        assert rows == [
            {"input_ids": d, "labels": own} for d, own in zip(DOCS, labels, strict=True)
        ]
    write_megatron(tmp_path / "neox/a_messages_label_document", labels[::-1], "<i4")
    with pytest.raises(ValueError, match=r"label_document\.bin does not fit"):
        tokens_of(tmp_path / "neox")


def test_a_merged_index_with_no_list_of_documents_gives_its_sequences(tmp_path):
    write_megatron(tmp_path / "a", DOCS)
    index = (tmp_path / "a.idx").read_bytes()
    (tmp_path / "a.idx").write_bytes(index[:26] + struct.pack("<Q", 1) + index[34 : -8 * len(DOCS)])
    assert tokens_of(tmp_path) == DOCS


def test_megatrons_own_cache_is_no_data(tmp_path):
    write_megatron(tmp_path / "web", DOCS)
    (cache := tmp_path / "web/cache/GPTDataset_indices").mkdir(parents=True)
    np.save(cache / "0f-GPTDataset-train-document_index.npy", np.arange(9))
    assert tokens_of(tmp_path / "web") == tokens_of(tmp_path) == DOCS


def test_a_last_shard_with_no_end_token_is_a_document(tmp_path):
    write_flat(tmp_path / "0.bin", DOCS)
    write_flat(tmp_path / "1.bin", [[9] * 10])
    assert tokens_of(Source(tmp_path, dtype="uint16", end_token=END)) == [*DOCS, [9] * 10]
