PYTHON ?= python3
OLDEST := ray==2.56.1 'transformers==5.20.*' 'accelerate==1.15.*' 'trl==1.14.*' 'peft==0.21.*'
LOCK := uv pip compile pyproject.toml --group dev --universal --python-version 3.10 --upgrade \
	--quiet --no-header --no-annotate
BIN := .venv/bin
# One process has the cluster and its tests, and the other runs the rest.
TWO_AT_A_TIME := --numprocesses 2 --dist loadgroup
SMOKE := tests/released tests/torch/test_collator.py tests/corpus/test_stage.py \
	tests/packing/test_stage.py tests/split/test_equal.py tests/torch/test_trl.py \
	tests/torch/test_loader_huggingface.py tests/torch/test_scalars.py tests/split/test_progress.py \
	tests/split/test_pressure.py::test_a_half_read_validation_set_does_not_stall_training \
	tests/split/test_pressure.py::test_a_task_that_misses_the_interrupt_is_ended_all_the_same \
	tests/corpus/test_resume.py::test_a_chain_of_resumes_at_other_world_sizes_gives_every_row_once

# Without bytecode, each of the hundreds of workers that the tests start compiles the package anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-fast test-stress test-jobs test-gpu test-oldest smoke-oldest test-newest \
	release-test lint api docs bench lock

# make demo ARGS="--data my.jsonl"
demo: .venv/.dev
	$(BIN)/python examples/train_packed.py $(ARGS)

# To pick tests by name, call .venv/bin/pytest.
test: .venv/.dev
	$(BIN)/pytest -m "not (job or stress)" $(TWO_AT_A_TIME) $(ARGS)

# Those of them that need no cluster and are not marked slow.
test-fast: .venv/.dev
	$(BIN)/pytest -m "not (cluster or job or slow or stress)" --numprocesses 2 --dist worksteal $(ARGS)

# Limits on memory, contention for CPUs, and processes that start and die.
test-stress: .venv/.dev
	$(BIN)/pytest -m stress $(TWO_AT_A_TIME) $(ARGS)

# Whole Ray Train jobs, such as the examples. Each spends most of its time importing torch.
test-jobs: .venv/.dev
	$(BIN)/pytest -m job $(ARGS)

test-gpu: .venv/.dev
	$(BIN)/pytest -m gpu -rs --capture=no tests release_tests $(ARGS)

smoke-oldest: .venv-oldest/.dev
	.venv-oldest/bin/pytest $(SMOKE) $(TWO_AT_A_TIME) $(ARGS)

test-oldest: .venv-oldest/.dev
	.venv-oldest/bin/pytest $(ARGS)

# `make test` on the newest release of every dependency, in a new environment each time.
test-newest:
	rm -rf .venv-newest
	$(MAKE) .venv-newest/.dev
	.venv-newest/bin/pytest -m "not (job or stress)" $(TWO_AT_A_TIME) $(ARGS)

# Moves the locked versions to the newest releases. Run `make test-newest` first.
lock: .venv/.dev
	$(BIN)/pip install --quiet uv
	$(BIN)/$(LOCK) --output-file locks/dev.txt
	printf '%s\n' $(OLDEST) | $(BIN)/$(LOCK) --constraints - --output-file locks/oldest.txt

# Several nodes, faults, real models and fresh installs. ARGS="-m quick" runs what CI runs.
release-test: .venv/.dev
	$(BIN)/pytest release_tests $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

# Writes docs/api.md from the docstrings.
api: .venv/.dev
	$(BIN)/python -m docs.api_page

# Builds the manual into site/. A broken link fails it.
docs: .venv/.dev
	$(BIN)/mkdocs build --strict

# Rewrites the figures in docs/performance.md and the README. LENGTHS is a folder of length histograms.
bench: .venv/.bench
	PYTHONPATH=examples $(BIN)/python -m release_tests.bench $(if $(LENGTHS),--lengths $(LENGTHS)) $(ARGS)

# The locked versions keep another project's release from breaking these environments.
.venv/.dev: locks/dev.txt
.venv-oldest/.dev: locks/oldest.txt
.venv/.dev .venv-oldest/.dev .venv-newest/.dev: pyproject.toml
	test -x $(@D)/bin/pip || $(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet "pip>=25.1"
	$(@D)/bin/pip install --quiet --editable . --group dev $(addprefix --constraint ,$(filter locks/%,$^))
	touch $@

# LitData asks for torchvision, which text does not need and which would replace our torch.
.venv/.bench: .venv/.dev
	$(BIN)/pip install --quiet --group dev --group bench --constraint locks/dev.txt
	$(BIN)/pip install --quiet --no-deps litdata==0.2.78
	touch $@
