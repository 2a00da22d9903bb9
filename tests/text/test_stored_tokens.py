"""`tokenize` passes on rows that have token ids, and never mixes those of two tokenizers."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from byte_tokenizer import byte_tokenizer
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from ray_equal_split import Packer, Source, describe_corpus, pack, read_corpus
from ray_equal_split.text import ExampleTokenizer, tokenize
from tests.corpus.files import corpus_of
from tests.corpus.token_files import write_megatron

TOKENIZER = byte_tokenizer()
HI = TOKENIZER("Hi")["input_ids"] + [TOKENIZER.eos_token_id]


def other_tokenizer():
    words = Tokenizer(models.WordLevel({"a": 0, "Hi": 1, "<end>": 2}, "a"))
    return PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>", name_or_path="words")


def test_stored_rows_keep_their_place_labels_and_masks():
    table = pa.table(
        {
            "input_ids": [[1, 2], None, [3, 4, 5], None, [6, 7]],
            "text": [None, "Hi", None, "", None],
            "labels": [None, None, [-100, 4, 5], None, None],
            "loss_mask": [None, None, [1, 1, 0], None, [0, 1]],
            "id": range(5),
        }
    )
    assert ExampleTokenizer(TOKENIZER, keep=["id"], invalid="drop")(table).to_pydict() == {
        "input_ids": [[1, 2], HI, [3, 4, 5], [6, 7]],
        "labels": [[1, 2], HI, [-100, 4, -100], [-100, 7]],
        "id": [0, 1, 2, 4],
    }


def test_a_stored_column_that_is_left_out_is_refused():
    with pytest.raises(ValueError, match="does not use the column 'seq_lengths'"):
        ExampleTokenizer(TOKENIZER)(pa.table({"input_ids": [[1, 2]], "seq_lengths": [[1, 1]]}))


@pytest.mark.parametrize("token", [len(TOKENIZER), -1, 2**32 + 1])
def test_an_id_beyond_the_vocabulary_is_an_error(token):
    with pytest.raises(ValueError, match=f"row 1 .*the token id {token}, and the tokenizer's ids"):
        ExampleTokenizer(TOKENIZER, invalid="drop")(pa.table({"input_ids": [[1], [2, token]]}))


def test_text_beside_ids_of_unknown_origin_is_refused():
    table = pa.table({"input_ids": [[1, 2]], "text": ["Hi"]})
    with pytest.raises(ValueError, match=r"ignore=\['input_ids'\] to tokenize .*=\['text'\]"):
        ExampleTokenizer(TOKENIZER, invalid="drop")(table)
    assert ExampleTokenizer(TOKENIZER, ignore=["input_ids"])(table)["input_ids"].to_pylist() == [HI]
    assert ExampleTokenizer(TOKENIZER, ignore=["text"])(table)["input_ids"].to_pylist() == [[1, 2]]
    ours = ExampleTokenizer(TOKENIZER, keep=["text"])(table.select(["text"]))
    ours = ours.set_column(2, "text", [["Changed"]])
    assert ExampleTokenizer(TOKENIZER)(ours)["input_ids"].to_pylist() == [HI]


def test_files_of_two_tokenizers_do_not_mix(tmp_path):
    text = pa.table({"text": ["Hi"]})
    pq.write_table(ExampleTokenizer(TOKENIZER)(text), tmp_path / "a.parquet")
    pq.write_table(Packer(8)(ExampleTokenizer(other_tokenizer())(text)), tmp_path / "b.parquet")
    with pytest.raises(ValueError, match=r"b.parquet: .* made by the tokenizer 'words'"):
        corpus_of(tmp_path)
    with pytest.raises(ValueError, match=r"source 'b' does not fit source 'a'.* 'words'"):
        corpus_of({name: tmp_path / f"{name}.parquet" for name in "ab"})
    with pytest.raises(ValueError, match="made by the tokenizer 'words'"):
        ExampleTokenizer(TOKENIZER)(pq.read_table(tmp_path / "b.parquet"))

    with_pad = byte_tokenizer()
    with_pad.add_tokens(["<more>"])
    assert ExampleTokenizer(with_pad)(pq.read_table(tmp_path / "a.parquet")).num_rows == 1


def test_an_added_id_must_mean_the_same_token(tmp_path):
    def with_token(token):
        (tokenizer := byte_tokenizer()).add_tokens([token])
        tokenizer.save_pretrained(tmp_path / "tokenizer")  # Always to the same folder.
        return ExampleTokenizer(tmp_path / "tokenizer")

    for name in ("note", "image"):
        made = with_token(f"<{name}>")(pa.table({"text": ["Hi", f"<{name}>"]}))
        assert made["input_ids"][1].as_py()[0] == len(TOKENIZER)
        pq.write_table(made, tmp_path / f"{name}.parquet")
    stored = pq.read_table(tmp_path / "note.parquet")
    assert len(with_token("<image>")(stored[:1])) == 1
    with pytest.raises(ValueError, match=r"row 1 .* is '<note>', which this tokenizer has as '<im"):
        with_token("<image>")(stored)
    with pytest.raises(ValueError, match="the same id would mean two things"):
        corpus_of(f"{tmp_path}/*.parquet")


def test_a_mixture_holds_stored_tokens_and_text_and_what_it_writes_says_so(cluster, tmp_path):
    write_megatron(tmp_path / "old", [[7, 8, 9]] * 100)
    (tmp_path / "new.txt").write_text("Hi\n" * 100)
    sources = {"old": tmp_path / "old", "new": Source(tmp_path / "new.txt", format="lines")}
    ds = tokenize(read_corpus(sources, weights={"old": 2, "new": 1}, tokens=900), TOKENIZER)
    rows = ds.take_all()
    assert sorted(row["labels"] for row in rows) == sorted([[7, 8, 9]] * 200 + [HI] * 100)
    assert [source.estimated for source in describe_corpus(ds).sources.values()] == [True, False]

    for name, made in (("tokens", ds), ("packs", pack(ds, 64))):
        made.write_parquet(tmp_path / name)
        with pytest.raises(ValueError, match=r"source 'data': .* other tokens by 'words'"):
            tokenize(read_corpus(tmp_path / name), other_tokenizer())
    with pytest.raises(ValueError, match=r"old.bin: row \d+: it has the token id 7"):
        tokenize(read_corpus(sources), other_tokenizer())
