"""`max_passes`, the warning about repeats, and what `describe_corpus` and `plan` say beforehand."""

import json
import random
import warnings
from collections import Counter

import pytest
from byte_tokenizer import byte_tokenizer

from ray_equal_split import Source, StateError, describe_corpus, pack, read_corpus
from ray_equal_split.cli import main
from ray_equal_split.corpus.advice import repeat_warnings
from ray_equal_split.corpus.description import describe
from ray_equal_split.corpus.order.mixture import Era, PassSize, chunk_bounds
from ray_equal_split.text import tokenize
from tests.corpus.files import corpus_of, ids_of, rows_of, write_source
from tests.helpers import flat, ids, load, splits_of

pytestmark = pytest.mark.filterwarnings("ignore:.*(mixes poorly|bytes for each one)")

FIRSTS = {"a": 0, "b": 10_000, "c": 20_000}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root, rows = tmp_path_factory.mktemp("sources"), {"a": 1000, "b": 500, "c": 50}
    return {name: write_source(root / name, FIRSTS[name], 2, rows[name]) for name in rows}


def capped(folders, **caps):
    return {name: Source(folder, max_passes=caps.get(name)) for name, folder in folders.items()}


def tokens_by_source(rows):
    tokens = Counter()
    for row in rows:
        tokens["abc"[row["id"] // 10_000]] += len(row["input_ids"])
    return tokens


def test_no_source_passes_its_limit_under_any_schedule_and_remix():
    draw = random.Random(0)

    def snap(name, position):
        return position

    def mixture(sizes, limits):
        starts = sorted({0, *(draw.randrange(30_000) for _ in range(draw.randrange(4)))})
        shares = [
            {n: draw.choice([0, 1, 2, 7]) for n in sizes} | {draw.choice("abc"): 1} for _ in starts
        ]
        weights = [{n: round(w / sum(s.values()), 12) for n, w in s.items()} for s in shares]
        return Era.first(sizes, list(zip(starts, weights, strict=True)), 9000, 5000, limits)

    ended = 0
    for _ in range(150):
        sizes = {name: PassSize(*(draw.randint(500, 3000) for _ in range(3))) for name in "abc"}
        limits = {name: draw.choice([0.5, 1, 3]) for name in sizes if draw.random() < 0.8}
        era, at = mixture(sizes, limits), dict.fromkeys(sizes, 0)
        for epoch in range(7):
            if epoch == 1:
                era = era.remixed(mixture(sizes, limits), epoch, 0, snap)
                era = Era.from_json(json.loads(json.dumps(era.to_json())))
            for _, before, after in chunk_bounds([era], epoch, 0, snap):
                assert before == at and all(after[name] >= at[name] for name in at)
                at = after
        most = {name: int(passes * sizes[name].length) for name, passes in limits.items()}
        assert all(at[name] <= most[name] for name in most)
        drawn = sum(at[name] * size.tokens / size.length for name, size in sizes.items())
        planned = era.trained + 6 * 9000
        assert drawn == pytest.approx(min(planned, era.last_token or planned), abs=40)
        if era.last_token is not None and era.last_token <= planned:
            ended += 1
            assert all(at[name] == most[name] for name, w in era.weights[-1][1].items() if w)
    assert ended > 30


def test_a_source_stops_at_its_limit_and_the_others_share_its_weight(folders):
    corpus = corpus_of(capped(folders, c=3), weights={"a": 2, "b": 1, "c": 5}, chunk_bytes=20_000)
    first, second = rows_of(corpus), rows_of(corpus, 1)
    assert Counter(row["id"] for row in first + second if row["id"] >= 20_000) == dict.fromkeys(
        range(20_000, 20_100), 3
    )
    tokens, description = tokens_by_source(first), describe(corpus)
    assert tokens["a"] / tokens["b"] == pytest.approx(2, rel=0.01)
    for name, source in description.sources.items():
        assert (
            source.tokens_drawn == pytest.approx(tokens[name], rel=0.002) and not source.estimated
        )
        assert source.share == pytest.approx(tokens[name] / tokens.total(), abs=0.001)
        assert source.bytes == sum(path.stat().st_size for path in folders[name].iterdir())
    assert (description.sources["c"].passes, description.sources["c"].files) == (3, 2)


def test_a_source_whose_files_change_keeps_its_count_of_passes(tmp_path):
    options = {"weights": {"data": 1}, "chunk_bytes": 3000}
    old = corpus_of(Source(write_source(tmp_path / "old", 0, 1, 400), max_passes=3), **options)
    new = corpus_of(Source(write_source(tmp_path / "new", 0, 1, 50), max_passes=3), **options)
    resumed = new.resumed(old.describe(1, 2), 1, 2, remix=True, check=True)
    rest = ids_of(resumed, 1, 2) + flat(ids_of(resumed, epoch) for epoch in range(2, 6))
    assert sorted(rest) == list(range(50))


def test_many_passes_get_a_warning_also_in_a_later_phase(folders):
    def found(sources, weights):
        return list(repeat_warnings(corpus_of(sources, weights=weights).first_era).values())

    even = dict.fromkeys(folders, 1)
    assert (
        "source 'c' is read 10" in (texts := found(folders, even))[0] and "max_passes" in texts[0]
    )
    assert len(texts) == 1 and not found(capped(folders, c=50), even)
    assert not found(folders, {"a": 20, "b": 10, "c": 3})
    assert "in epoch 2" in found(folders, [(0, {"a": 1, "b": 1}), (130_000, even)])[0]


def test_a_limit_needs_weights(folders):
    with pytest.raises(ValueError, match=r"max_passes limits the sources \['c'\] under weights="):
        corpus_of(capped(folders, c=1))
    assert ids_of(corpus_of(capped(folders, c=1), holdout=0.1, part="holdout"))


def test_the_data_ends_when_every_source_is_used_up(cluster, folders):
    sizes = tokens_by_source(rows_of(corpus_of(folders)))
    options = {"weights": dict.fromkeys(folders, 1), "tokens": 50_000, "chunk_bytes": 100_000}
    with pytest.warns(match=f"ends after {sizes.total() + sizes['c']:,} tokens, in epoch 1"):
        ds = read_corpus(capped(folders, a=1, b=1, c=2), **options)
    assert describe_corpus(pack(ds, 64)).ends_after == sizes.total() + sizes["c"]
    (split,) = splits_of(ds, 1)
    seen, state = ids(split), split.state_dict()
    assert split.progress().passes["c"] == 2 and "passes: a 0.6" in str(split.progress())

    with pytest.warns(match="the data ends"):
        (split,) = splits_of(read_corpus(capped(folders, a=1, b=1, c=3), **options), 1)
    with pytest.raises(StateError, match=r"max_passes is .*remix=True"):
        load([split], state)
    load([split], state, remix=True)
    seen += ids(split)
    assert split.progress().passes == {"a": 1, "b": 1, "c": 3}
    with pytest.warns(match="epoch 2 is empty"):
        assert ids(split) == []
    assert Counter(Counter(seen).values()) == {1: 3000, 3: 100}


def test_raw_text_is_described_by_a_sample_and_warned_of_once(cluster, tmp_path):
    for name, rows in (("web", 3000), ("wiki", 30)):
        (tmp_path / name).write_text("".join(f"line {number:04}\n" for number in range(rows)))
    sources = {name: Source(tmp_path / name, format="lines") for name in ("web", "wiki")}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        raw = read_corpus(sources, weights={"web": 1, "wiki": 1}, tokens=6000)
        description = describe_corpus(tokenize(raw, byte_tokenizer()))
    (repeats,) = (str(each.message) for each in caught if "max_passes" in str(each.message))
    assert "source 'wiki' is read 10.0 times" in repeats
    assert description.sources["web"].tokens == 30_000 and "~30,000" in str(description)
    assert describe_corpus(raw).sources["web"].tokens is None
    with pytest.raises(ValueError, match="one call of read_corpus"):
        describe_corpus(raw.union(raw))


def test_the_plan_command_describes_a_mixture(folders, tmp_path, capsys):
    byte_tokenizer().save_pretrained(tmp_path / "tokenizer")
    (tmp_path / "b.txt").write_text("four\n" * 200)
    (tmp_path / "a.jsonl").write_text('{"input_ids": [1, 2]}\n' * 50)
    mixture = f"plan --source a={tmp_path}/a.jsonl --source b={tmp_path}/b.txt --weight a=1"
    mixture += f" --weight b=1 --tokens 1e4 --max-passes a=4 --tokenizer {tmp_path}/tokenizer"
    assert main(mixture.split()) == 1
    assert "with --format text for one document a file" in capsys.readouterr().err
    assert main(f"{mixture} --format b=lines --json --max-length 100 --world-size 4".split()) == 0
    out, err = capsys.readouterr()
    report = json.loads(out)
    a, b = report["sources"].values()
    assert (a["tokens"], a["tokens_drawn"], a["passes"], a["estimated"]) == (100, 400, 4, False)
    assert (b["tokens"], b["tokens_drawn"], b["estimated"]) == (1000, 9600, True)
    assert report["steps_per_epoch"] == 25 and "source 'b' is read 9.6 times" in err
