"""Every code block of the README and the manual runs. A tiny model stands in for the real one."""

import json
import re
import shlex
import subprocess
import sys
from urllib.parse import urlencode

import pyarrow as pa
import pyarrow.fs as pafs
import pyarrow.parquet as pq
import pytest
import ray
import torch
import torch.distributed as dist
from byte_tokenizer import byte_tokenizer
from fine_tuning import tiny_llama
from finetune_chat import CHATS
from transformers import LlamaForCausalLM

import ray_equal_split
from docs import api_page
from ray_equal_split import pack, streaming_split
from ray_equal_split.cli import main
from release_tests.headlines import headlines
from tests.corpus.test_storage import FaultyS3
from tests.corpus.token_files import documents, write_flat, write_megatron
from tests.manual import GUIDES, MODEL, PAGES, ROOT, SCRIPTS, blocks, commands

ROWS = pa.table({"input_ids": [[row % 250] * (2 + row % 30) for row in range(200)]})

# With the flaws of the real file: an empty answer, and an example that fits no pack.
ALPACA = [{"instruction": f"Double {n}.", "input": "", "output": f"{2 * n}"} for n in range(200)]
ALPACA += [{"instruction": "Say", "input": "it.", "output": text} for text in ("", "it " * 600)]
# What each script must print.
PRINTS = {
    "README": r"(?s)0 \[\[[\d, ]+\], \[[\d, ]+\]\]\n1 \[.*step 9: loss \d",
    "replace-streaming-split": re.escape(str([[100, 100, 85]] * 3)),
    "save-and-resume": r"(?s)steps \[0, 1, 2, 3, 4, 5\].*one worker took the steps \[6, 7, 8, 9\]",
    "exact-steps": "40 steps, of which the last was in epoch 2",
    "ramp-up-the-batch": r"(?s)step 2: 1 batches.*step 3: 4 batches.*step 6: 8 batches",
    "extend-the-context": "step 3: rows of 32, 256 tokens\nstep 4: rows of 128, 256 tokens",
    "change-the-mixture": r"1: {'web': \d+}\n.*code.*\n.*web.*\nstep 4: {'code': \d+}",
    "loss-by-source": r"step 19, web: loss \d.*\ntokens so far: {'\w+': \d+, '\w+': \d+}",
    "loss-spike": r"had the rows \[.*\b300\b.*\nwent on to step \d+",
    "validate": r"step 19: validation loss \d.*\n{'code': \d.*, 'web': \d",
    "tables-and-images": r"step 13: loss 0\.0",
    "large-models": r"(?s)FSDP2: loss [0-3]\..*pipeline, step 9: loss [0-3]\.",
    "several-nodes": "the last checkpoint is my-bucket/runs/my-run/checkpoint",
    "hangs": "rank 1 is behind, at row 20",
}


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.stem)


@pytest.fixture
def model(tmp_path, monkeypatch):
    """Works in a folder with the files that the pages name. Returns the model's folder."""
    monkeypatch.chdir(tmp_path)
    LlamaForCausalLM(tiny_llama()).save_pretrained("model")
    byte_tokenizer().save_pretrained("model")
    (tmp_path / "chats.json").write_text(json.dumps(CHATS))
    (tmp_path / "alpaca_data.json").write_text(json.dumps(ALPACA, indent=4))
    for name in ("web", "code", "data"):
        (tmp_path / name).mkdir()
        pq.write_table(ROWS, tmp_path / name / "0.parquet")
    write_megatron(tmp_path / "web_text_document", documents(200))
    write_flat(tmp_path / "train.bin", documents(200))
    return str(tmp_path / "model")


def is_excerpt(block):
    def flush_left(text):
        return re.sub(r"(?m)^ +", "", text)

    return any(flush_left(block) in flush_left(p.read_text()) for p in ROOT.glob("examples/*.py"))


@each([page for page in PAGES if page not in SCRIPTS + GUIDES and blocks(page, "python")])
def test_python_blocks_run(cluster, model, page):
    """They may use a dataset of tokens, a split of its packs, a model and a training loop."""
    ds = ray.data.from_arrow(ROWS)
    names = {
        "ds": ds,
        "split": streaming_split(pack(ds, 64), 1, deterministic=True)[0],
        "model": LlamaForCausalLM(tiny_llama()),
        "loop": lambda: None,
    }
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        for block in blocks(page, "python"):
            if not is_excerpt(block):
                exec(compile(block.replace(MODEL, model), page.name, "exec"), names)
    finally:
        dist.destroy_process_group()


@each([page for page in GUIDES if page not in SCRIPTS])
def test_a_guide_runs_by_itself(cluster, page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    exec(compile("\n".join(blocks(page, "python")), page.name, "exec"), {})
    assert re.search(PRINTS[page.stem], capsys.readouterr().out)


def with_a_local_bucket(script, request):
    s3 = FaultyS3()
    request.addfinalizer(s3.server.shutdown)
    client = pafs.S3FileSystem(
        access_key="a", secret_key="b", allow_bucket_creation=True, **s3.where
    )
    client.create_dir("my-bucket")
    pq.write_table(ROWS, "my-bucket/web/0.parquet", filesystem=client)
    return re.sub(r's3://(.*)"', rf's3://a:b@\1?{urlencode(s3.where)}"', script)


@pytest.mark.job
@each(SCRIPTS)
def test_scripts_run(cluster, model, page, tmp_path, monkeypatch, request):
    monkeypatch.setenv("RAY_ADDRESS", ray.get_runtime_context().gcs_address)
    script = "\n".join(blocks(page, "python")).replace(MODEL, model)
    if "s3://" in script:
        script = with_a_local_bucket(script, request)
    (tmp_path / "job.py").write_text(script)
    done = subprocess.run([sys.executable, "job.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    if "pretraining" in page.name:
        assert "it came from row 40 of forum.txt" in done.stdout
        spike, end = (int(re.search(rf"{w} step (\d+)", done.stdout)[1]) for w in ("at", "to"))
        assert 75 <= spike < end == 140 and "highest on the forum" in done.stdout
        sums, counting, forum = map(float, re.findall(r"held-out loss ([\d.]+)", done.stdout))
        # An untrained model has 5.5. The forum holds out two rows, so its loss is noisy.
        assert max(sums, counting) < 2.5 and forum < 4.5
    elif "fine-tuning" in page.name:
        before, after = re.search(r"([\d.]+) before, ([\d.]+) after", done.stdout).groups()
        assert float(after) < float(before)
    else:
        assert re.search(PRINTS[page.stem], done.stdout + done.stderr), done.stdout


@each([page for page in PAGES if commands(page, "ray-equal-split")])
def test_commands_run(cluster, model, page):
    for line in commands(page, "ray-equal-split"):
        assert main(shlex.split(line.replace(MODEL, model))[1:]) == 0, line


@each(PAGES)
def test_a_page_names_only_what_exists(page):
    text, project = page.read_text(), (ROOT / "pyproject.toml").read_text()
    tests = "".join(path.read_text() for path in ROOT.glob("*tests/**/test_*.py"))
    assert set(re.findall(r"^```(\w+)", text, re.MULTILINE)) <= {"python", "pycon", "sh", "text"}
    known = sum(len(commands(page, program)) for program in ("ray-equal-split", "make", "pip"))
    assert known == sum(len(block.splitlines()) for block in blocks(page, "sh"))
    for extras in re.findall(r'pip install "\.\[(.*?)\]"', text):
        assert all(f"\n{extra} = [" in project for extra in extras.split(","))
    for target in re.findall(r"(?:`|^)make ([a-z-]+)", text, re.MULTILINE):
        assert f"\n{target}:" in (ROOT / "Makefile").read_text()
    for name in re.findall(r"`(test_\w+)`", text):
        assert f"def {name}(" in tests
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", text):
        assert (page.parent / target).exists()


def test_troubleshooting_quotes_real_messages():
    source = "".join(path.read_text() for path in ROOT.glob("ray_equal_split/**/*.py"))
    source = re.sub(r"""["']\s*\n\s*f?["']""", "", source)  # Joins the lines of each message.
    pages = ROOT / "docs/troubleshooting.md", ROOT / "docs/how-to/hangs.md"
    rows = (line for page in pages for line in page.read_text().splitlines())
    quoted = [q for row in rows if row[:1] == "|" for q in re.findall("`(.*?)`", row.split("|")[1])]
    assert len(quoted) > 20
    assert [message for message in quoted if message not in source] == []


def test_the_readme_has_the_figures_of_the_manual():
    assert headlines(ROOT / "docs/performance.md") in (ROOT / "README.md").read_text()


def test_the_api_page_has_every_public_name():
    listed = {name.rpartition(".")[2] for name in api_page.NAMES}
    assert {*ray_equal_split.__all__, *ray_equal_split.torch.__all__} <= listed
    assert api_page.PAGE.read_text() == api_page.page(), "run `make api`"


def test_the_readme_links_to_every_guide():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in GUIDES if f"(docs/how-to/{page.name})" not in readme] == []
