import hashlib
import json
from itertools import accumulate, pairwise

import numpy as np
import pyarrow as pa
import pytest
from ray.data.extensions import ArrowTensorArray, ArrowVariableShapedTensorArray

from ray_equal_split import Packer


def sequences(*lengths):
    """A table in which no two tokens are the same."""
    tokens = [list(range(a, b)) for a, b in pairwise([0, *accumulate(lengths)])]
    return pa.table({"input_ids": pa.array(tokens, pa.list_(pa.int32())), "id": range(len(tokens))})


def unpack(packs, column="input_ids"):
    """Each id's values, with the pieces of a split sequence joined again."""
    pieces = []
    for pack in packs.to_pylist():
        assert len(pack[column]) == sum(pack["seq_lengths"])
        bounds = pairwise([0, *accumulate(pack["seq_lengths"])])
        for key, (a, b) in zip(pack["id"], bounds, strict=True):
            pieces.append((pack["input_ids"][a], key, pack[column][a:b]))
    joined = {}
    for _, key, values in sorted(pieces, key=lambda piece: piece[:2]):
        joined.setdefault(key, []).extend(values)
    return joined


def by_id(table, column="input_ids"):
    return {row["id"]: row[column] for row in table.to_pylist() if row[column]}


@pytest.mark.parametrize("seed", range(60))
def test_unpacking_gives_back_the_input(seed):
    rng = np.random.default_rng(seed)
    table = sequences(*rng.integers(0, 60, 150))
    cuts = [5, *np.sort(rng.integers(5, 150, 6)), 150]
    table = pa.concat_tables(table.slice(a, b - a) for a, b in pairwise(cuts))
    align, most = int(rng.choice([1, 4])), [None, 2][seed % 2]
    packs, counts = Packer(
        42,
        overlong="split",
        algorithm=rng.choice(["ffd", "tight"]),
        window=rng.choice([7, 50, 1000]),
        balance=[None, 3, 4][seed % 3],
        align=align,
        max_sequences=most,
    ).pack(table)
    packs.validate(full=True)
    assert unpack(packs) == by_id(table)
    for lengths in packs["seq_lengths"].to_pylist():
        assert 0 < sum(n + -n % align for n in lengths) <= 42
        assert len(lengths) <= (most or 42)
    assert (counts.packs, counts.tokens) == (len(packs), sum(map(len, by_id(table).values())))


@pytest.mark.parametrize(
    ("options", "digest"),
    [
        ({}, "eaf30cbedd86aa2a"),
        ({"seed": 1, "algorithm": "tight"}, "86b3a29fa40bc4ef"),
        ({"balance": 4, "align": 2, "max_sequences": 4}, "f5aaf5b0460d4db6"),
    ],
)
def test_the_packs_of_a_given_input_never_change(options, digest):
    """Saved resume states point into this stream. A new order needs a new state version."""
    table = sequences(*(10 + i * i % 37 for i in range(500)))
    ids = Packer(100, window=200, **options)(table)["id"].to_pylist()
    assert hashlib.sha256(json.dumps(ids).encode()).hexdigest()[:16] == digest


@pytest.mark.parametrize("seed", range(5))
def test_an_order_gives_the_packs_of_the_shuffled_table(seed):
    rng = np.random.default_rng(seed)
    table = sequences(*rng.integers(0, 60, 150))
    table = table.append_column("words", table["input_ids"].cast(pa.list_(pa.string())))
    table, order = pa.concat_tables([table[:40], table[40:]]), rng.permutation(150)
    packer = Packer(42, window=64, overlong=["split", "truncate"][seed % 2])
    assert list(packer.windows(table, order)) == list(packer.windows(table.take(order)))


def test_packs_are_shuffled_by_seed_and_anew_in_each_window():
    def longest(table, **options):
        return [lengths[0] for lengths in Packer(99, **options)(table)["seq_lengths"].to_pylist()]

    table = sequences(*range(50, 70), *range(70, 90))
    assert longest(table, shuffle=False) == list(range(89, 49, -1))
    assert longest(table) == longest(table, seed=0) != longest(table, seed=1)
    windowed = np.array(longest(table, window=20))
    assert sorted(windowed[:20]) == list(range(50, 70))
    assert (windowed[:20] + 20 != windowed[20:]).any()


@pytest.mark.parametrize(("max_length", "packs"), [(8, 2), (9, 2), (17, 1), (10**15, 1)])
def test_four_sequences_of_four(max_length, packs):
    assert len(Packer(max_length)(sequences(4, 4, 4, 4))) == packs


ROWS = np.arange(12).reshape(4, 3)
FORMS = {
    **{str(kind): pa.array(ROWS.tolist(), pa.list_(kind)) for kind in (pa.uint8(), pa.int16())},
    "large_list": pa.array(ROWS.tolist(), pa.large_list(pa.uint64())),
    "list_view": pa.array(ROWS.tolist(), pa.list_view(pa.int32())),
    "fixed_size_list": pa.array(ROWS.tolist(), pa.list_(pa.int32(), 3)),
    "arrow tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(ROWS),
    "ray tensor": ArrowTensorArray.from_numpy(ROWS),
    "ray ragged tensor": ArrowVariableShapedTensorArray.from_numpy([ROWS[0, :1], *ROWS[1:]]),
}


@pytest.mark.parametrize("form", FORMS)
def test_the_last_rows_of_every_kind_of_column(form):
    table = pa.table({"input_ids": FORMS[form]})
    packs = Packer(6)(table.slice(2))
    assert packs.to_pylist() == [{"input_ids": list(range(6, 12)), "seq_lengths": [3, 3]}]
    kind = table["input_ids"].type
    kind = getattr(kind, "value_type", None) or kind.scalar_type
    assert packs["input_ids"].type == pa.list_(kind)
    assert Packer(6)(table.slice(0, 0)).schema == packs.schema


@pytest.mark.parametrize(
    ("kind", "make"),
    [
        (pa.int64(), lambda token: -token),
        (pa.float32(), lambda token: token / 2),
        (pa.float64(), lambda token: token if token % 3 else None),
        (pa.bool_(), lambda token: token % 3 == 0),
        (pa.string(), str),
        (pa.list_(pa.int8(), 2), lambda token: [token, 1]),
        (pa.struct({"start": pa.int8()}), lambda token: {"start": token}),
    ],
)
def test_per_token_columns_stay_aligned(kind, make):
    table = sequences(3, 0, 9, 1, 5, 2)
    values = [[make(token) for token in row] for row in table["input_ids"].to_pylist()]
    chunks = pa.chunked_array([values[:3], values[3:]], pa.large_list(kind))
    table = table.append_column("extra", chunks).slice(1)
    packs = Packer(6, overlong="split")(table)
    assert packs["extra"].type == pa.list_(kind)
    assert unpack(packs, "extra") == by_id(table, "extra")


def test_a_tensor_with_a_vector_for_each_token():
    vectors = [np.arange(4).reshape(2, 2), np.arange(4, 10).reshape(3, 2)]
    table = sequences(2, 3).append_column("v", ArrowVariableShapedTensorArray.from_numpy(vectors))
    assert unpack(Packer(5)(table), "v") == {0: vectors[0].tolist(), 1: vectors[1].tolist()}


def test_a_list_column_is_per_token_unless_declared():
    table = sequences(2, 1).append_column("tags", pa.array([["a", "b"], ["c", "d", "e"]]))
    with pytest.raises(
        ValueError, match=r"'tags' has 3 values.* 1 tokens.*per_sequence=\['tags'\]"
    ):
        Packer(4)(table)
    packs = Packer(4, per_sequence=["tags"])(table)
    assert packs["tags"].to_pylist() == [[["a", "b"], ["c", "d", "e"]]]


def test_null_sequences_count_as_empty_even_with_values_under_them():
    hidden = pa.array([False, True, False, False])
    tokens = pa.ListArray.from_arrays([0, 2, 4, 4, 5], [1, 2, None, 4, 5], mask=hidden)
    packs, counts = Packer(4).pack(pa.table({"input_ids": tokens}))
    assert packs["input_ids"].to_pylist() == [[1, 2, 5]]
    assert counts.empty == 2


@pytest.mark.parametrize("rows", [[], [[], []], [None], [np.array([])]])
def test_only_empty_sequences_give_no_packs_and_the_usual_schema(rows):
    packs = Packer(4, balance=2)(pa.table({"input_ids": rows}))
    assert len(packs) == 0
    assert packs.schema == Packer(4)(pa.table({"input_ids": [[1]]})).schema


@pytest.mark.parametrize(
    ("overlong", "kept", "report"),
    [
        ("split", [1, 2, 4, 4], "split 1 of 2 sequences over 4 tokens, and kept every token"),
        ("truncate", [2, 4], "truncated 1 of 2 sequences over 4 tokens, which cut 5 tokens"),
        ("drop", [2], "dropped 1 of 2 sequences over 4 tokens, 9 tokens in all"),
    ],
)
def test_overlong_sequences_are_reported(overlong, kept, report, warned):
    packs = Packer(4, overlong=overlong)(sequences(9, 2))
    assert sorted(packs["seq_lengths"].combine_chunks().flatten().to_pylist()) == kept
    assert warned.messages == [f"Packing 'input_ids': {report}."]


@pytest.mark.parametrize(("name", "off"), [("labels", -100), ("completion_mask", 0)])
def test_truncation_that_cuts_all_labels_is_reported(name, off, warned):
    rows = [[off, off, off, 1], [off, off, 1, 1], [off, off, off, off], [1, off, off, 1]]
    Packer(3, overlong="truncate")(sequences(4, 4, 4, 4).append_column(name, pa.array(rows)))
    assert "cut all the labels of 2 of them" in warned.text


def test_small_windows_get_a_warning_only_where_they_waste(warned):
    table = sequences(*[10] * 3_000)
    Packer(100, window=1_001)(table)
    Packer(100, window=10)(table)
    Packer(100)(table.slice(0, 11))
    assert not warned.messages
    Packer(100, window=15)(table)
    assert "waste 24.9%, because window=15 gives only about 2 packs at a time" in warned.text


def test_a_window_of_too_many_tokens_is_refused():
    row = pa.LargeListArray.from_arrays([0, 2**20], np.zeros(2**20, np.int8))
    table = pa.table({"input_ids": pa.chunked_array([row] * 2**11)})
    with pytest.raises(ValueError, match=r"2,147,483,648 tokens.*lower window"):
        Packer(2**20)(table)


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        (sequences(9), {}, r"9 tokens in column 'input_ids' exceeds max_length=8; pass overlong"),
        (sequences(7), {"align": 3}, r"exceeds max_length=8 \(6 at align=3\)"),
        (
            sequences(1),
            {"column": "ids"},
            r"no column 'ids'; the columns are \['input_ids', 'id'\]",
        ),
        (sequences(1), {"per_sequence": ["tags"]}, "no column 'tags'"),
        (pa.table({"input_ids": [[1, None]]}), {}, "'input_ids' has a null inside a sequence"),
        (pa.table({"input_ids": ["text"]}), {}, "its type is string; tokenize first"),
        (pa.table({"input_ids": [[0.5]]}), {}, "lists of integer token ids"),
        (pa.table({"input_ids": [[1]], "seq_lengths": [[1]]}), {}, "already packed"),
        ({"input_ids": [[1]]}, {}, 'batch_format="pyarrow"'),
        (pa.table({"input_ids": [[1, -100]]}), {}, "'input_ids' has the negative token -100"),
        (pa.table({"input_ids": [[1]], "labels": [[0.5]]}), {}, "0.5, which is not a whole number"),
        (sequences(1).append_column("id", [[7]]), {}, "2 columns named 'id'"),
        (
            sequences(9).append_column("attention_mask", [[[[1] * 9] * 9]]),
            {"overlong": "truncate"},
            "'attention_mask' is a 2-D mask",
        ),
        (None, {"windw": 5}, "unknown options.*windw.*did you mean 'window'"),
        (None, {"shuffle": "no"}, "shuffle must be True or False, not 'no'"),
        (None, {"window": 10**30}, "window must be at most"),
        (None, {"align": 2**40}, "align must be at most"),
        (None, {"column": 3}, "column must be a name"),
        (None, {"per_sequence": 3}, "per_sequence takes a list of names"),
        (None, {"window": 0}, "window must be at least 1"),
        (None, {"window": 1e4}, "window must be an integer"),
        (None, {"overlong": "cut"}, "overlong must be one of"),
        (None, {"align": 16}, "align=16 exceeds max_length=8"),
        (None, {"window": 4, "balance": 8}, "raise window"),
        (None, {"per_sequence": "tags"}, r"a list of names, such as \['tags'\]"),
    ],
)
def test_bad_input(table, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Packer(8, **options)(table)
