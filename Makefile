PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# TVM imports PyTorch wherever it can, which would slow every other test, so it is kept apart.
TORCH := $(VENV)/torch
WITH_TORCH := tests/torch_models tests/gpu/test_benchmark.py

# The tests start many processes, each of which would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-long test-gpu lint bench bench-gpu

demo: $(VENV)/.installed
	$(BIN)/schedlib demo

test: $(VENV)/.installed-dev
	$(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder

test-long: $(VENV)/.installed-dev $(TORCH)/.installed
	$(BIN)/pytest -n 2 --dist loadgroup -m long $(addprefix --ignore ,$(WITH_TORCH))
	PYTHONPATH=$(abspath $(TORCH)) $(BIN)/pytest -n 2 -m long $(WITH_TORCH)

test-gpu: $(VENV)/.installed-dev
	$(BIN)/pytest -n auto -m gpu tests/gpu

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy schedlib
	$(BIN)/lint-imports --no-cache

bench: $(VENV)/.installed-bench
	$(BIN)/python benchmarks/dense.py
	$(BIN)/python benchmarks/models.py

# It installs nothing, so that it also runs on a host with no network and no venv.
bench-gpu:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) benchmarks/gpu.py $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(TORCH)/.installed: | $(BIN)/pip
	$(BIN)/pip install --upgrade --target $(TORCH) torch==2.13.0 expecttest
	touch $@

$(VENV)/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -e .
	touch $@

$(VENV)/.installed-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -e ".[$*]"
	touch $@
