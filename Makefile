PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-long test-gpu lint bench

demo: $(VENV)/.installed
	$(BIN)/schedlib demo

test: $(VENV)/.installed-dev
	$(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder

test-long: $(VENV)/.installed-dev
	$(BIN)/pytest -n 2 -m long

test-gpu: $(VENV)/.installed-dev $(VENV)/.installed-bench
	$(BIN)/pip install torch
	$(BIN)/pytest -n auto -m gpu tests/gpu
	$(BIN)/python benchmarks/gpu.py --sweep
	$(BIN)/python benchmarks/gpu_models.py

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy schedlib
	$(BIN)/lint-imports --no-cache

bench: $(VENV)/.installed-bench
	$(BIN)/python benchmarks/dense.py
	$(BIN)/python benchmarks/models.py

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -e .
	touch $@

$(VENV)/.installed-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -e ".[$*]"
	touch $@
