# Each target sets up what it needs in $(VENV).
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
MODEL ?= nvidia/LocateAnything-3B
TEST_PACKAGES = hypothesis 'moto[server]' mypy pytest-xdist regex ruff scipy
CORE_TESTS = tests/core tests/client $(patsubst %,tests/engine/test_%.py,cpu hub recorded) tests/datasets/*_s3.py
RESOLUTION_oldest = lowest-direct
RESOLUTION_newest = highest

.PHONY: demo quick test all-tests lint oldest newest gpu-check

demo: $(VENV)/has-xla
	$(BIN)/la-neuron demo

quick: lint
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m "not slow"

# The linters run beside the tests.
test: $(VENV)/has-dev
	$(MAKE) --no-print-directory --jobs 2 lint all-tests

# With PYTHONDONTWRITEBYTECODE set, each process that a test starts would otherwise compile these sources again.
all-tests: $(VENV)/has-dev
	$(BIN)/python -m compileall -q la_neuron tests
	$(BIN)/pytest --numprocesses 2 --dist loadfile

# `dev` holds many packages back. Here the tests' own come second, so that they cannot move ours.
oldest newest: $(BIN)/uv
	$(BIN)/uv venv --clear --python $(PYTHON) $(VENV)/$@
	$(BIN)/uv pip install --python $(VENV)/$@ --resolution $(RESOLUTION_$@) --editable '.[media,parquet,s3,serve]'
	$(BIN)/uv pip freeze --python $(VENV)/$@ --exclude-editable >$(VENV)/$@/held.txt
	$(BIN)/uv pip install --python $(VENV)/$@ --constraint $(VENV)/$@/held.txt $(TEST_PACKAGES)
	$(VENV)/$@/bin/pytest --numprocesses 2 --dist loadfile $(CORE_TESTS)

# Needs an NVIDIA card. BENCH_FLAGS=--baseline also times the official code.
gpu-check: $(VENV)/has-serve
	$(BIN)/python -m scripts.gpu_check
	$(BIN)/la-neuron doctor
	$(BIN)/la-neuron bench $(MODEL) --device cuda --workloads picture,picture:slow,prompts,screen,scenes $(BENCH_FLAGS)

lint: $(VENV)/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet uv

$(VENV)/has-%: pyproject.toml | $(BIN)/uv
	$(BIN)/uv pip install --compile-bytecode --python $(BIN)/python --editable '.[$*]'
	touch $@
