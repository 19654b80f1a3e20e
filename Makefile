# Every target but those for a GPU sets up what it needs in .venv or in a folder named .venv-*.
PYTHON ?= python3
BIN := .venv/bin
NEWEST_PYTHON := 3.14
BACKENDS := tensorflow jax torch
export KERAS_BACKEND ?= jax

.PHONY: demo test test-quick test-slow test-bare test-oldest test-platforms test-exports
.PHONY: test-cuda test-applications lint docs reference bench test-counts counts
.PHONY: gpu-packages test-gpu bench-gpu

$(BIN)/python:
	@echo "Making .venv"
	@$(PYTHON) -m venv .venv

# The pin comes first so that no later requirement brings in another build of torch.
.venv/has-torch: | $(BIN)/python
	@echo "Installing torch"
	@$(BIN)/pip install --quiet --no-compile torch==2.13.0
	@touch $@

.venv/demo-%: pyproject.toml $(if $(filter torch,$(KERAS_BACKEND)),.venv/has-torch) | $(BIN)/python
	@echo "Installing keras-pooling[$*,examples]"
	@$(BIN)/pip install --quiet --no-compile --editable '.[$*,examples]'
	@touch $@

# pip takes two minutes over these 140 packages. uv keeps the torch that is already there.
.venv/dev: pyproject.toml .venv/has-torch
	$(BIN)/pip install --quiet uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --editable '.[dev]'
	touch $@ $(BACKENDS:%=.venv/demo-%)

UV := $(BIN)/uv --quiet

.venv-oldest/floors: pyproject.toml tests/floors.py | .venv/dev
	$(UV) venv --allow-existing --python $(BIN)/python .venv-oldest
	$(BIN)/python -m tests.floors > $@.txt
	$(UV) pip install --python .venv-oldest --requirement $@.txt --editable . dask hypothesis pytest pytest-xdist scikit-image
	touch $@

.venv-exports/tools: pyproject.toml | .venv/dev
	$(UV) venv --allow-existing --python $(BIN)/python .venv-exports
	$(BIN)/pip --python .venv-exports install --quiet --no-deps --no-compile torch==2.13.0
	$(UV) pip install --python .venv-exports --editable '.[torch]' coremltools litert-torch pytest pytest-xdist
	touch $@

# XLA's compiler for GPUs. In .venv, JAX would look for a GPU in every process.
.venv-xla-gpu/plugin: .venv/dev
	version=$$($(BIN)/python -c 'import jaxlib; print(jaxlib.__version__)') && \
	$(UV) pip install --python $(BIN)/python --no-deps --upgrade --target .venv-xla-gpu \
		jax-cuda13-plugin==$$version jax-cuda13-pjrt==$$version
	touch $@
WITH_XLA_GPU := PYTHONPATH=$(CURDIR)/.venv-xla-gpu JAX_PLATFORMS=cpu JAX_SKIP_CUDA_CONSTRAINTS_CHECK=1

.venv-newest-python:
	micromamba create --quiet --yes --channel conda-forge --prefix ./$@ python=$(NEWEST_PYTHON)

demo: .venv/demo-$(KERAS_BACKEND)
	@$(BIN)/python examples/demo.py

test: .venv/dev
	$(BIN)/python -m tests

test-slow: .venv/dev
	$(BIN)/python -m tests slow

test-counts: .venv-xla-gpu/plugin
	$(WITH_XLA_GPU) $(BIN)/python -m tests counts

test-quick: .venv/dev
	$(BIN)/python -m tests quick

# The README's first example, where one backend's extra is all that is installed.
test-bare: .venv/dev .venv-newest-python
	$(BIN)/python -m tests.bare .venv-newest-python/bin/python

test-platforms: .venv/dev
	$(BIN)/python -m tests.platforms

test-exports: .venv-exports/tools
	$(BIN)/python -m tests exports

test-cuda: .venv/dev
	$(BIN)/python -m tests cuda

test-applications: .venv/dev
	$(BIN)/python -m tests.applications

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

reference: .venv/dev
	$(BIN)/python docs/reference.py

bench: .venv/dev
	$(BIN)/python -m benchmarks.models
	$(BIN)/python -m benchmarks

counts: .venv-xla-gpu/plugin
	$(WITH_XLA_GPU) $(BIN)/python -m benchmarks.counts
	$(BIN)/python -m benchmarks.counts.instructions

# These two run in $(PYTHON) itself, which has the user's CUDA frameworks. They install nothing.
gpu-packages:
	@$(PYTHON) -m benchmarks.gpu_packages

test-gpu: gpu-packages
	$(PYTHON) -m tests.gpu

bench-gpu: gpu-packages
	$(PYTHON) -m benchmarks.gpu
	$(PYTHON) -m benchmarks.models --gpu --settings default --backends jax torch --steps training \
		--only MNIST stem volume --rounds 1 --out out/gpu
