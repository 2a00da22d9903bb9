"""Folders as real tools write them give their training rows once, or advice that does."""

import ast
import gzip
import json
import re

import datasets
import pytest

from tests.corpus.files import corpus_of, rows_of

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

SHARD = "-00000-of-00001.jsonl"


def card(*configs):
    return f"---\nlicense: mit\nconfigs: {json.dumps(configs)}\n---\n# A dataset\n---\n"


def config(name, default=False, **splits):
    files = [{"split": split, "path": path} for split, path in splits.items()]
    return {"config_name": name, "data_files": files, **({"default": True} if default else {})}


# A file that begins with "+" is to be trained on. The last of an entry may be its dataset card.
HUB = {
    "shards": [f"+data/train{SHARD}", f"data/test{SHARD}", f"data/validation{SHARD}"],
    "files by split": ["+train.jsonl", "test.jsonl", "dev.jsonl"],
    "folders by split": ["+train/a.jsonl", "+train/b.jsonl", "val/a.jsonl", "test/a.jsonl"],
    "split in a name": ["+c4-train.00000.jsonl", "c4-validation.00000.jsonl"],
    "long names": ["+training_set.jsonl", "testing_set.jsonl", "evaluation.jsonl"],
    "no split": ["+a.jsonl", "+sub/b.jsonl"],
    "the default": ["+data/train-0.jsonl", "sample/a.jsonl", card(
        config("default", train="data/train-*"), config("sample", train="sample/*"))],
    "marked as default": ["+all/a.jsonl", "math/a.jsonl", card(
        config("math", train="math/*"), config("all", True, train="all/*"))],
    "one configuration": ["+x/a.jsonl", "x/b.jsonl", card(
        config("main", train="x/a*", test="x/b*"))],
    "a list of paths": ["+train.jsonl", "+dev.jsonl", "test.jsonl", card(
        config("default", train=["train.jsonl", "dev.jsonl"], test="test.jsonl"))],
    "one pattern": ["+a/x/1.jsonl", "b/1.jsonl", card(
        {"config_name": "default", "data_files": "a/**/*.jsonl"})],
    "patterns": ["+a.jsonl", "+b.jsonl", "c.jsonl", card(
        {"config_name": "default", "data_files": ["a.jsonl", "b.jsonl"]})],
    "data_dir": ["+en/train.jsonl", "en/test.jsonl", "fr/train.jsonl", card(
        {"config_name": "en", "data_dir": "en", "default": True},
        {"config_name": "fr", "data_dir": "fr"})],
    "no configs": ["+train.jsonl", "test.jsonl", "---\nlicense: mit\n---\n"],
    "line ends of Windows": ["+a.jsonl", "b.jsonl", card(
        config("default", train="a*")).replace("\n", "\r\n")],
}  # fmt: skip
OTHERS = {
    "letter case": ["+Train.jsonl", "TEST.jsonl"],
    "languages": ["+en/train.jsonl", "en/val.jsonl", "+fr/train.jsonl"],
    "only a test split": ["+test-0.jsonl", "+test-1.jsonl"],
    "only train_sft": [f"+data/train_sft{SHARD}", f"data/test_sft{SHARD}"],
    "a part of a download": ["+sample/10BT/0.jsonl", card(
        config("default", train="data/*/*"), config("10BT", train="sample/10BT/*"))],
    "a card of no file here": ["+a.jsonl", card(config("default", train="data/*"))],
    "a README without front matter": ["+a.jsonl", "# Notes\nconfigs: none\n"],
    "a clone": ["+data/a.jsonl", ".git/objects/b.jsonl", ".gitattributes", "LICENSE"],
    "hf download": ["+a.jsonl", ".cache/huggingface/download/a.jsonl.metadata"],
    "a loading script": ["+data/a.jsonl", "dataset.py", "dataset_infos.json"],
    "Spark": ["+part-00000-c000.json", "+part-00001-c000.json", "_SUCCESS", ".part-00000.crc"],
    "Hive": ["+lang=en/0.jsonl", "+lang=fr/0.jsonl", "_metadata"],
    "Ray Data": ["+1_000000_000000.json", "+1_000001_000000.json"],
    "a zip from macOS": ["+data/a.jsonl", "__MACOSX/data/._a.jsonl", ".DS_Store"],
    "Jupyter": ["+a.jsonl", ".ipynb_checkpoints/a-checkpoint.jsonl", "look.ipynb"],
    "Dolma": ["+documents/0.jsonl", "+documents/1.jsonl", "SHA256SUMS"],
}  # fmt: skip
# Each has the words before the advice that a user would follow.
REFUSED = {
    "SmolTalk": ("for 'all' pass", "+data/all/train-0.jsonl", "data/math/train-0.jsonl", card(
        config("all", train="data/all/train-*"), config("math", train="data/math/train-*"))),
    "GSM8K": ("for 'socratic' pass", "main/train.jsonl", "+socratic/train.jsonl",
        "socratic/test.jsonl", card(config("main", train="main/train*"),
        config("socratic", train="socratic/train*", test="socratic/test*"))),
    "UltraFeedback": ("split train_prefs' pass", f"+data/train_prefs{SHARD}",
        f"data/train_sft{SHARD}", card(config(
            "default", train_prefs="data/train_prefs-*", train_sft="data/train_sft-*"))),
    "UltraFeedback without its card": ("split 'train_prefs' is", f"+data/train_prefs{SHARD}",
        f"data/train_sft{SHARD}", f"data/train_gen{SHARD}", f"data/test_prefs{SHARD}"),
    "datatrove's removed": ("pass", "+output/0.jsonl", "+output/1.jsonl", "removed/1_url/0.jsonl"),
    "datatrove's logs": ("pass", "+output/0.jsonl", "logs/executor.json", "logs/stats/00000.json",
        "logs/completions/00000", "logs/logs/task_00000.log"),
    "a manifest": ("pass", "+shard_0.jsonl", "+shard_1.jsonl", "manifest.jsonl"),
    "a file of no split": ("pass", "+web.jsonl", "web-test.jsonl"),
    "validation and test": ("split 'validation' is", "+validation.jsonl", "test.jsonl"),
    "an unknown split": ("both, pass", f"+data/train{SHARD}", f"+data/extra{SHARD}",
        f"data/test{SHARD}"),
    "two formats": ("pass", "+a.jsonl", "a.ndjson"),
    "Delta": ("rewritten, pass", "+part-0.jsonl", "_delta_log/0.json"),
}  # fmt: skip


def write(folder, names):
    """Returns the rows that are to be trained on. Each names its file."""
    for name in names:
        path = folder / ("README.md" if "\n" in name else name.lstrip("+"))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(name if "\n" in name else json.dumps({"file": name}), newline="")
    return sorted(name for name in names if name[0] == "+")


def read(paths):
    return sorted(row["file"] for row in rows_of(corpus_of(paths)))


@pytest.mark.parametrize("name", [*HUB, *OTHERS])
def test_it_needs_no_option(name, tmp_path):
    wanted = write(tmp_path / "download", (HUB | OTHERS)[name])
    assert read(tmp_path / "download") == read(tmp_path) == wanted


@pytest.mark.slow
@pytest.mark.parametrize("name", HUB)
def test_datasets_reads_the_same_files(name, tmp_path):
    wanted = write(tmp_path / "download", HUB[name])
    builder = datasets.load_dataset_builder(str(tmp_path / "download"), cache_dir=str(tmp_path))
    files = builder.config.data_files["train"]
    assert sorted("+" + file.partition("download/")[2] for file in files) == wanted


@pytest.mark.parametrize("name", REFUSED)
def test_its_advice_works_in_one_round(name, tmp_path):
    words, *names = REFUSED[name]
    wanted = write(tmp_path, names)
    with pytest.raises(ValueError, match=words) as error:
        read(tmp_path)
    advice = re.search(rf"{words} ('[^']*'|\[.*?'\])", str(error.value))[1]
    assert read(ast.literal_eval(advice)) == wanted


@pytest.mark.parametrize("splits", [["train"], ["train", "unsupervised"], ["all"]])
def test_a_saved_dataset_dict_gives_its_training_split(splits, tmp_path):
    parts = {split: datasets.Dataset.from_dict({"file": [split]}) for split in splits}
    datasets.DatasetDict(parts).save_to_disk(tmp_path)
    assert read(tmp_path) == splits[:1]


def test_a_card_that_cannot_be_read_is_refused(tmp_path):
    write(tmp_path, ["a.jsonl", "---\nconfigs: [{\n---\n"])
    with pytest.raises(ValueError, match=r"README\.md .* cannot be read.*a glob"):
        read(tmp_path)


def test_a_job_that_had_read_the_whole_folder_is_told_the_glob(tmp_path):
    write(tmp_path, ["a.jsonl", "sub/b.jsonl"])
    saved = corpus_of(tmp_path).describe(0, 0)
    write(tmp_path, [card(config("default", train="a*"))])
    with pytest.raises(ValueError, match="saved job's files are") as error:
        corpus_of(tmp_path).resumed(saved, 0, 0, remix=False, check=True)
    globs = ast.literal_eval(re.search(r"files are (\[.*?\])", str(error.value))[1])
    assert len(rows_of(corpus_of(globs).resumed(saved, 0, 0, remix=False, check=True))) == 2


def test_a_source_that_holds_out_no_row_is_named(tmp_path):
    write(tmp_path, ["small.jsonl"])
    (tmp_path / "large.jsonl").write_text("\n".join(f'{{"id": {n}}}' for n in range(900)))
    with pytest.warns(UserWarning, match=r"\['small'\] have too few rows to hold any out"):
        corpus_of({p.stem: p for p in tmp_path.iterdir()}, holdout=0.01, part="holdout")


ROWS = [{"question": 'Say "hi", C:\\', "answer": "a\\b"}, {"question": "Two\nlines", "answer": "x"}]
PLAIN = 'question,answer\n"Say ""hi"", C:\\",a\\b\n"Two\nlines",x\n'


@pytest.mark.parametrize(
    "text",
    [
        PLAIN,
        'question,answer\n"Say \\"hi\\", C:\\\\",a\\b\n"Two\nlines",x\n',
        f"My data, May 2024\n\n{PLAIN}",
        f"Export\n{PLAIN}",
        f"\nMy data,\nMade in May,\n,\n{PLAIN}",
        PLAIN.replace("answer\n", "answer\n\n"),
    ],
    ids=["plain", "Spark", "title", "one word", "spreadsheet", "blank line"],
)
def test_csv_gives_the_rows_of_a_clean_file(text, tmp_path):
    (tmp_path / "a.csv").write_text(text)
    assert rows_of(corpus_of(tmp_path, shuffle=False)) == ROWS


def test_a_broken_stream_still_gives_the_rows_before_the_break(tmp_path):
    text = "id,text\n" + "".join(f"{n},{hash((n, 1))}\n" for n in range(100_000))
    data = gzip.compress(text.encode())
    (tmp_path / "a.csv.gz").write_bytes(data[: len(data) * 9 // 10])
    with pytest.warns(UserWarning, match="a.csv.gz"):
        rows = rows_of(corpus_of(tmp_path, damaged="skip", shuffle=False))
    assert [row["id"] for row in rows] == list(range(len(rows))) and len(rows) > 50_000


def test_a_header_of_two_rows_gives_the_lower_one(tmp_path):
    (tmp_path / "a.csv").write_text("Details,,Values\nquestion,answer,score\na,b,3\n")
    assert rows_of(corpus_of(tmp_path)) == [{"question": "a", "answer": "b", "score": 3}]


def test_a_first_row_that_looks_like_a_header_stays_a_row(tmp_path):
    (tmp_path / "a.csv").write_text("word,synonym\n\nanswer,response\n")
    assert rows_of(corpus_of(tmp_path)) == [{"word": "answer", "synonym": "response"}]
