import gzip
import json
import subprocess
import sys
import sysconfig
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from byte_tokenizer import byte_tokenizer

from ray_equal_split import cli, pack, read_corpus
from ray_equal_split.corpus import parallel
from tests.corpus.files import write_source

ROWS = [{"input_ids": list(range(n))} for n in (5, 9, 2, 7, 12, 3, 0, 8)]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)


@pytest.fixture
def sample(tmp_path):
    path = tmp_path / "sample.jsonl"
    path.write_text(LINES)
    return path


@pytest.fixture
def plan(capsys):
    def run(path, *options):
        assert cli.main(["plan", str(path), "--max-length=10", "--json", *options]) == 0
        return json.loads(capsys.readouterr().out)

    return run


@pytest.mark.slow
def test_the_installed_command_prints_a_report(sample):
    command = Path(sysconfig.get_path("scripts"), "ray-equal-split")
    arguments = ["plan", sample, "--max-length", "10", "--world-size", "2"]
    output = subprocess.check_output([command, *arguments], text=True)
    lines = [" ".join(line.split()) for line in output.splitlines()]
    assert f"5 to 8 3 {'#' * 40}" in lines
    assert "unpacked, padded to 10 7 37.14% 3" in lines
    assert "packed, tight 5 12.00% 2" in lines
    assert "sequences 7 (1 overlong, 1 empty)" in lines
    assert "steps per epoch 2 (2 packs a rank)" in lines
    assert any(line.startswith("idle share") for line in lines)


def test_json(sample, plan):
    report = plan(sample, "--batch-size=2", "--overlong=drop", "--remainder=pad")
    assert report["input"] == {"files": 1, "sequences": 8, "tokens": 46}
    assert [report[key] for key in ("packs", "steps_per_epoch", "lost_tokens")] == [4, 2, 12]
    assert [tuple(row.values()) for row in report["histogram"]] == [
        (2, 2, 1),
        (3, 4, 1),
        (5, 8, 3),
        (9, 16, 2),
    ]
    assert report["layouts"]["unpacked_dynamic"]["padding"] == pytest.approx(1 - 34 / 48)
    assert plan(sample, "--global-batch=2", "--world-size=3")["steps_per_epoch"] == 3
    assert plan(sample, "--balance=3")["packs"] == 6


def test_it_counts_the_packs_of_a_job(cluster, tmp_path, plan):
    folder = write_source(tmp_path / "a", 0, 3, 200, longest=10)
    for seed in range(3):
        packs = pack(read_corpus(folder, seed=seed), 10, window=7)
        assert plan(folder, "--window=7", f"--seed={seed}")["packs"] == packs.count()


def test_dropping_everything_gives_no_steps(tmp_path, plan):
    (tmp_path / "long.jsonl").write_text(json.dumps(ROWS[4]))
    assert plan(tmp_path, "--overlong=drop")["steps_per_epoch"] == 0


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("bom.jsonl", LINES.encode("utf-8-sig")),
        ("utf16.jsonl", LINES.encode("utf-16")),
        ("crlf.jsonl", LINES.replace("\n", "\r\n").encode()),
        ("blank.jsonl", ("\n" + LINES.replace("\n", "\n \n")).encode()),
        ("unended.txt", LINES.rstrip().encode()),
        ("null.jsonl", LINES.replace("[]", "null").encode()),
        ("array.json", json.dumps(ROWS, indent=2).encode()),
        ("zipped.jsonl.gz", gzip.compress(LINES.encode(), mtime=0)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_spellings_change_nothing(name, content, sample, plan):
    sample.with_name(name).write_bytes(content)
    assert plan(sample.with_name(name)) == plan(sample)


def test_a_folder_is_read_in_sorted_order(sample, plan, capsys):
    folder = sample.parent / "data"
    (folder / "b").mkdir(parents=True)
    pq.write_table(pa.Table.from_pylist(ROWS[3:]), folder / "b" / "0.parquet")
    pq.write_table(pa.Table.from_pylist(ROWS[:3]), folder / "a.parquet")
    (folder / "_SUCCESS").touch()
    (folder / "notes.txt").touch()
    report, expected = plan(folder, "--window=2"), plan(sample, "--window=2")
    expected["input"]["files"] = 2
    assert report == expected
    (folder / "notes.txt").write_text("Perhaps data.")
    assert cli.main(["plan", str(folder), "--max-length=10"]) == 1
    assert "notes.txt" in capsys.readouterr().err


def test_text_with_a_tokenizer(tmp_path, plan):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({"?": 0}, unk_token="?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path / "words")
    rows = [{"text": "one two three"}, {"text": None}, {"text": "café noir"}]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    for name in ("a.jsonl", "a.parquet"):
        report = plan(tmp_path / name, "--tokenizer", str(tmp_path / "words"))
        assert (report["tokens"], report["invalid"], report["packs"]) == (5, 0, 1)
        assert "left out 1 blank rows" in report["warnings"]


@pytest.fixture
def chats(tmp_path):
    byte_tokenizer().save_pretrained(tmp_path / "bytes")
    turns = [{"role": "user", "content": "hi\x1b[2J"}, {"role": "assistant", "content": "yo"}]
    rows = [{"messages": turns}, {"prompt": "a", "chosen": "b", "rejected": "cc"}]
    (path := tmp_path / "chats.json").write_text(json.dumps(rows))
    return [
        "plan",
        str(path),
        "--max-length=64",
        "--tokenizer",
        str(tmp_path / "bytes"),
        "--join-prompt",
    ]


def test_examples_of_any_kind_and_the_share_that_is_scored(chats, capsys):
    assert cli.main([*chats, "--json", "--show=1"]) == 0
    out, err = capsys.readouterr()
    report = json.loads(out)
    assert (report["sequences"], report["tokens"], report["scored_share"]) == (3, 34, 8 / 34)
    assert "row 0: 27 tokens, 3 scored" in err


def test_show_sets_the_scored_tokens_apart(chats, capsys, monkeypatch):
    cli.main([*chats, "--show=5"])
    out = capsys.readouterr().out
    assert r"<|turn|>user\nhi\x1b[2J<|end|><|turn|>assistant\n[[yo<|end|>]]" in out
    assert "row 1, rejected: 4 tokens, 3 scored\na[[cc<|end|>]]" in out
    assert "scored: 23.5% of the tokens" in out and "\x1b" not in out
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    cli.main([*chats, "--show=1"])
    assert "\x1b[32myo<|end|>\x1b[0m" in capsys.readouterr().out


def test_an_invalid_example_is_named_or_dropped(chats, capsys):
    Path(chats[1]).write_text(
        json.dumps([{"text": "a"}, {"text": "a", "input": "b", "output": "c"}])
    )
    assert cli.main(chats) == 1
    assert (
        "row 1: its columns fit several kinds of example; pass --column text or"
        in capsys.readouterr().err
    )
    assert cli.main([*chats, "--invalid=drop"]) == 0
    assert "left out 1 invalid examples" in capsys.readouterr().out


def test_unused_columns_are_named_renamed_or_ignored(chats, capsys):
    row = {"ask": "a", "completion": "b", "score": 1, "label": 0, "my hint": ["c"]}
    Path(chats[1]).write_text(json.dumps([row]))
    flags = [*chats, "--rename", "ask=prompt", "--show=1"]
    assert cli.main(flags) == 1
    assert "pass --ignore label --ignore 'my hint'. Or" in capsys.readouterr().err
    assert cli.main([*flags, "--ignore", "label", "--ignore", "my hint"]) == 0
    out, err = capsys.readouterr()
    assert "a[[b<|end|>]]" in out and "warning" not in err


def test_special_tokens_are_split_on_request(chats, plan):
    Path(chats[1]).write_text(json.dumps([{"text": "<|turn|>"}]))
    tokens = [
        plan(chats[1], *chats[2:], *flag)["tokens"] for flag in ([], ["--split-special-tokens"])
    ]
    assert tokens == [1 + 1, 8 + 1]


def test_damage_is_an_error_or_is_skipped(sample, plan, capsys):
    expected = plan(sample)
    sample.write_text(LINES + '{"input_ids": [1,\n')
    assert cli.main(["plan", str(sample), "--max-length=10"]) == 1
    assert "--damaged skip" in capsys.readouterr().err
    assert cli.main(["plan", str(sample), "--max-length=10", "--json", "--damaged=skip"]) == 0
    out, err = capsys.readouterr()
    assert json.loads(out) == expected and "line 9" in err


def test_budgets_and_other_algorithms(tmp_path, plan):
    rows = [row | {"images": 1} for row in ROWS[:4]]
    (path := tmp_path / "a.json").write_text(json.dumps(rows))
    assert plan(path, "--budget", "images=1")["packs"] == 4
    assert plan(path, "--algorithm=concat")["layouts"]["concat"]["rows"] == 3


def test_progress_goes_to_standard_error(sample, capsys, monkeypatch):
    monkeypatch.setattr(parallel, "_QUIET_S", 0)
    cli.main(["plan", str(sample), "--max-length=10", "--json"])
    out, err = capsys.readouterr()
    assert json.loads(out)["packs"] == 5
    assert "Reading chunks: 1" in err and "Planning by tight: 100%" in err


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (None, [], "no such file or folder"),
        (b"", [], "has no rows"),
        (b'{"input_ids": [1]}\n\n{"input_ids": [1', [], "line 3: not JSON Lines"),
        (b'[{"input_ids": [1]}', [], "line 1: not a JSON array"),
        (b'{"text": "a"}', [], "no column 'input_ids'; the columns are ['text']"),
        (b'{"text": "a"}', ["--column=text"], "its type is string; pass --tokenizer"),
        (b'{"input_ids": [1, null]}', [], "a token that is no integer: None"),
        (b'{"input_ids": 7}', [], "its type is int64"),
        (b'{"input_ids": [1], "seq_lengths": [1]}', [], "already packed"),
        (b'{"input_ids": [1], "note": "caf\xe9"}', [], "line 1: the text is not UTF-8"),
        (b"PAR1 and no more", [], "Parquet"),
        (LINES.encode(), ["--overlong=error"], "12 tokens in column 'input_ids' exceeds"),
        (LINES.encode(), ["--column=a", "--column=b"], "--column was given 2 times"),
        (LINES.encode(), ["--show=1"], "--show needs --tokenizer"),
        (LINES.encode(), ["--world-size=0"], "world_size must be at least 1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_error_is_one_line_that_names_the_cause(content, options, message, tmp_path, capsys):
    path = tmp_path / "data.jsonl"
    if content is not None:
        path.write_bytes(content)
    assert cli.main(["plan", str(path), "--max-length=10", *options]) == 1
    out, err = capsys.readouterr()
    assert not out and err.count("\n") == 1
    assert message in err
