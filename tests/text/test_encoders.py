"""The ids and labels never depend on which encoder ran. No cluster."""

import random
import sys

import numpy as np
import pyarrow as pa
import pytest

from ray_equal_split.text import ExampleTokenizer
from ray_equal_split.text.encode import Encoder, Model, why_slow
from tests.text.scoring import table_of
from tests.text.styles import STYLES, TAGS, odd_text, styled

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

KINDS = [(style, "plain") for style in STYLES]
KINDS += [(style, tag) for style in ("llama3", "qwen", "gemma") for tag in list(TAGS)[1:]]


@pytest.mark.parametrize("splits", [False, True])
@pytest.mark.parametrize(("style", "tag"), KINDS)
def test_documents_get_the_ids_of_transformers(style, tag, splits):
    tokenizer, rng = styled(style, tag), random.Random(f"{style}/{tag}")
    texts = [f"{odd_text(rng)}." for _ in range(400)]
    found = ExampleTokenizer(tokenizer, split_special_tokens=splits)(pa.table({"text": texts}))
    expected = tokenizer(texts, add_special_tokens=False, split_special_tokens=splits)["input_ids"]
    assert found["input_ids"].to_pylist() == [[*ids, tokenizer.eos_token_id] for ids in expected]


@pytest.mark.parametrize(("style", "tag"), KINDS)
def test_labels_are_those_that_offsets_give(style, tag, monkeypatch):
    tokenizer, rng = styled(style, tag), random.Random(f"{style}/{tag}")
    roles = ("user", "assistant") * 2
    rows = [
        {"messages": [{"role": r, "content": odd_text(rng)} for r in roles]} for _ in range(150)
    ]
    rows += [{"prompt": odd_text(rng), "completion": odd_text(rng)} for _ in range(150)]
    fast = ExampleTokenizer(tokenizer)(table_of(*rows))
    expected = tokenizer.apply_chat_template([row["messages"] for row in rows[:150]])["input_ids"]
    assert fast["input_ids"][:150].to_pylist() == expected
    monkeypatch.setitem(sys.modules, "fastokens", None)
    monkeypatch.setattr(Encoder, "token_bytes", None)
    assert fast == ExampleTokenizer(tokenizer)(table_of(*rows))


@pytest.mark.parametrize("style", STYLES)
def test_the_log_names_the_encoder_that_is_used(style, caplog):
    model = Model(styled(style))
    is_fast = Encoder(model, False)._fast is not None
    assert is_fast == (not why_slow(model))
    assert is_fast or style not in ("gpt2", "llama3", "qwen", "gemma", "roberta")
    caplog.set_level("INFO", "ray_equal_split")
    ExampleTokenizer(styled(style)).log_encoder()
    assert f"with {'fastokens' if is_fast else 'Transformers'}" in caplog.text


def test_a_difference_in_the_sample_switches_to_transformers(monkeypatch):
    table = pa.table({"text": ["the quick brown fox"] * 9})
    expected, quickly = ExampleTokenizer(styled("gpt2"))(table), Encoder._quickly

    def wrongly(self, texts):
        found = quickly(self, texts)
        return found._replace(ids=np.zeros_like(found.ids))

    monkeypatch.setattr(Encoder, "_quickly", wrongly)
    with pytest.warns(UserWarning, match="fastokens and Transformers gave other ids"):
        assert ExampleTokenizer(styled("gpt2"))(table) == expected
