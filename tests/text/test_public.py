"""Popular datasets are read with no option, or after one round of the advice in their error."""

import ast
import json
import re

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ray_equal_split import pack, read_corpus
from ray_equal_split.text import ExampleTokenizer, tokenize
from ray_equal_split.text.stage import look_at_corpus, stage_for
from tests.corpus.files import corpus_of, rows_of
from tests.text.public import ADVISED, GOOD, PROSE, READ, USER, row_of
from tests.text.scoring import scored, table_of
from tests.text.test_dialects import QWEN, chat, one
from tests.text.test_templates import CALL, ENCODER, FOLDER, TOKENIZER, TOOL

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def saved(path, rows):
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    else:
        path.write_text("\n".join(map(json.dumps, rows)))
    return path


def looked_at(path, **options):
    """What `tokenize` does at its call."""
    examples = ExampleTokenizer(TOKENIZER, **options)
    examples._encoder = ENCODER
    look_at_corpus(corpus_of(path), stage_for(examples), examples)
    return examples


def advice(error, keyword):
    """The value that an error tells its reader to pass for this keyword."""
    found = re.search(rf"\b{keyword}=(lambda .*\)|\[.*?\]|\{{.*?\}}|'.*?'|True)", str(error.value))
    return eval(found[1]) if keyword == "transform" else ast.literal_eval(found[1])


def learned(examples, path):
    table = pa.Table.from_pylist(rows_of(corpus_of(path, shuffle=False)))
    return [[t.strip() for t in scored(TOKENIZER, row)] for row in examples(table).to_pylist()]


def expected(columns):
    return ["Pong<|end|>", "No<|end|>"][: 1 + ("chosen" in columns or "preferred" in columns)]


def test_four_in_five_need_no_option():
    assert len(READ) + len(ADVISED) >= 80 and len(READ) >= 4 * len(ADVISED)


@pytest.mark.parametrize("suffix", [".parquet", ".jsonl"])
@pytest.mark.parametrize("name", READ)
def test_it_is_read_with_no_option(name, suffix, tmp_path):
    path = saved(tmp_path / f"data{suffix}", [row_of(READ[name])] * 2)
    assert learned(looked_at(path), path) == [expected(READ[name])] * 2


@pytest.mark.parametrize("name", ADVISED)
def test_its_advice_works_in_one_round(name, tmp_path):
    columns, keyword = ADVISED[name]
    rows = [row := row_of(columns)] * 2
    if row.get("label") is True:
        rows.append(row | {"completion": [GOOD | {"content": "No"}], "label": False})
    path = saved(tmp_path / "data.parquet", rows)
    template = {"chat_template": QWEN} if "medical" in name else {}
    with pytest.raises(ValueError, match=r"data\.parquet: row 0") as error:
        looked_at(path, **template)
    assert 'drop"' not in str(error.value)
    options = {keyword: advice(error, keyword)}
    if transform := options.pop("transform", None):
        pq.write_table(transform(pq.read_table(path)), path)
    found = learned(looked_at(path, **options, **template), path)
    if template:
        assert found == [[f"<think>\n{PROSE}\n</think>\n\nPong<|im_end|>"]] * 2
    else:
        assert found == [expected(columns)] * 2


@pytest.mark.parametrize(
    ("first", "later"),
    [
        ({"question": "Ping", "answer": "Pong", "note": "short"}, {"note": PROSE}),
        (row_of(READ["tatsu-lab/alpaca"]), {"text": PROSE}),
        (chat(USER, GOOD, reasoning="on"), {"reasoning": PROSE}),
        (chat(USER, GOOD | {"by": "Ann"}), chat(USER, GOOD | {"by": PROSE})),
        ({"prompt": "Ping ", "completion": "Pong"}, {"prompt": "Ping"}),
    ],
)
def test_no_later_value_of_an_accepted_column_ends_a_job(first, later, tmp_path):
    examples = looked_at(saved(tmp_path / "data.jsonl", [first] * 2))
    (row,) = examples(table_of(first | later)).to_pylist()
    assert scored(TOKENIZER, row) == ["Pong<|end|>"]
    with pytest.raises(ValueError, match=r"does not use|nothing between|several kinds"):
        looked_at(saved(tmp_path / "other.jsonl", [first | later, first]))


def test_blank_documents_are_left_out_and_counted(tmp_path):
    rows = [{"text": text, "url": "a"} for text in ("", "Pong", None, "")]
    examples = looked_at(path := saved(tmp_path / "data.parquet", rows))
    with pytest.warns(UserWarning, match="left out 3 of 4 rows, because they are blank"):
        assert learned(examples, path) == [["Pong<|end|>"]]
    for row, options in (({"text": None, "body": PROSE}, {}), ({"a": "b"}, {"column": "c"})):
        with pytest.raises(ValueError, match=r"no kind|nothing in column"):
            one(row, **options)


def test_a_prompt_that_runs_into_its_answer_has_a_way_to_each_reading():
    example = {"prompt": "Ping?", "response": "Pong"}
    with pytest.raises(ValueError, match=r"as in 'Ping\?Pong'") as error:
        one(example, invalid="drop")
    as_chat = one(chat(USER | {"content": "Ping?"}, GOOD))
    assert one(example, rename=advice(error, "rename")) == as_chat
    joined = one(example, join_prompt=advice(error, "join_prompt"))
    assert "Ping?Pong" in TOKENIZER.decode(joined["input_ids"])


def test_a_renamed_answer_is_the_one_that_is_learned():
    example = {"task": "Ping", "worked": "Pong", "answer": "4"}
    rename = {"task": "question", "worked": "response"}
    with pytest.raises(ValueError, match="does not use the column 'answer'") as error:
        one(example, rename=rename)
    assert one(example, rename=rename, ignore=advice(error, "ignore")) == one(chat(USER, GOOD))


def test_reasoning_that_the_template_cannot_show_is_refused():
    example, rename = {"question": "Ping", "cot": PROSE, "answer": "Pong"}, {"cot": "reasoning"}
    plain = (FOLDER / "qwen2_5.jinja").read_text(encoding="utf-8")
    with pytest.raises(ValueError, match="cannot show the reasoning in column 'cot'") as error:
        one(example, rename=rename, invalid="drop", chat_template=plain)
    options = {keyword: advice(error, keyword) for keyword in ("ignore", "rename")}
    expected = one(chat(USER, GOOD), chat_template=plain)
    assert one(example, chat_template=plain, **options) == expected


def test_tools_and_tags_that_a_dataset_has_written_out_appear_once():
    listed = {"role": "system", "content": f"<tools>{json.dumps([TOOL])}</tools>"}
    result = {"role": "tool", "content": "<tool_response>\nrain\n</tool_response>"}
    call = {"role": "assistant", "content": "", "tool_calls": [CALL]}
    row = one(chat(listed, USER, call, result, GOOD, tools=[TOOL]), chat_template=QWEN)
    text = TOKENIZER.decode(row["input_ids"])
    assert text.count("UNSEEN weather") == text.count("<tool_response>") == text.count("rain") == 1


@pytest.mark.parametrize("rows", [3, 400])
def test_the_default_json_of_pandas_gets_advice_that_works(rows, tmp_path):
    pd.DataFrame([{"question": "Ping", "answer": "Pong"}] * rows).to_json(tmp_path / "a.json")
    with pytest.raises(ValueError, match="as pandas' to_json writes") as error:
        looked_at(tmp_path / "a.json")
    path = tmp_path / "b.jsonl"
    eval(str(error.value).partition("each row: ")[2], {"pandas": pd, "NEW": path})
    assert learned(looked_at(path), path) == [["Pong<|end|>"]] * rows


def test_a_row_that_fits_no_pack_is_refused_at_the_call(cluster, tmp_path):
    rows = [{"text": "a" * (99 if row == 700 else 9)} for row in range(999)]
    tokens = tokenize(read_corpus(saved(tmp_path / "data.jsonl", rows)), TOKENIZER)
    with pytest.raises(ValueError, match=r"data\.jsonl: sequence of 10\d tokens.*overlong="):
        pack(tokens, 64)
    assert pack(tokens, 128).count()
