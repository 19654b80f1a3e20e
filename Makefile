# Every target sets up what it needs in .venv, or in .venv-oldest.
PYTHON ?= python3
BIN := .venv/bin
BACKENDS := tensorflow jax torch
export KERAS_BACKEND ?= jax

.PHONY: demo test test-quick test-oldest lint docs bench test-gpu bench-gpu

$(BIN)/python:
	$(PYTHON) -m venv .venv

# The pin comes first so that no later requirement brings in another build of torch.
.venv/has-torch: | $(BIN)/python
	$(BIN)/pip install --quiet --no-compile torch==2.13.0
	touch $@

.venv/demo-%: pyproject.toml $(if $(filter torch,$(KERAS_BACKEND)),.venv/has-torch) | $(BIN)/python
	$(BIN)/pip install --quiet --no-compile --editable '.[$*,examples]'
	touch $@

# pip takes two minutes over these 140 packages. uv keeps the torch that is already there.
.venv/dev: pyproject.toml .venv/has-torch
	$(BIN)/pip install --quiet uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --editable '.[dev]'
	touch $@ $(BACKENDS:%=.venv/demo-%)

.venv-oldest/bin/python:
	$(PYTHON) -m venv .venv-oldest

.venv-oldest/floors: pyproject.toml tests/floors.py | .venv-oldest/bin/python
	.venv-oldest/bin/python -m tests.floors > $@.txt
	.venv-oldest/bin/pip install --quiet --no-compile --requirement $@.txt --editable . hypothesis pytest
	touch $@

demo: .venv/demo-$(KERAS_BACKEND)
	$(BIN)/python examples/demo.py

test: .venv/dev
	$(BIN)/python -m tests

test-quick: .venv/dev
	$(BIN)/python -m tests quick

# Two versions of Numba would overwrite each other's kernels in one cache.
test-oldest: .venv-oldest/floors
	NUMBA_CACHE_DIR=$(CURDIR)/.venv-oldest/kernels .venv-oldest/bin/python -m tests oldest

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: .venv/dev
	$(BIN)/mkdocs build --strict --quiet

bench: .venv/dev
	$(BIN)/python -m benchmarks.models
	$(BIN)/python -m benchmarks

test-gpu: .venv/dev
	$(BIN)/python -m tests.gpu

bench-gpu: .venv/dev
	$(BIN)/python -m benchmarks.gpu
	$(BIN)/python -m benchmarks.models --gpu --backends jax torch --out out/gpu
