PYTHON ?= python3
VENV ?= .venv
WORKERS ?= 2
BIN := $(VENV)/bin
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -n $(WORKERS) --dist loadfile

.PHONY: demo test test-slow test-slurm benchmark

demo: $(VENV)/installed
	$(BIN)/interp run

test: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(PYTEST) -m 'not slow and not slurm'

test-slow: $(VENV)/installed-dev
	$(PYTEST) -m slow

test-slurm: $(VENV)/installed-dev
	$(BIN)/pytest -m slurm

benchmark: $(VENV)/installed-dev
	$(BIN)/python benchmarks/run.py
	$(BIN)/python benchmarks/few_shot.py
	$(BIN)/python benchmarks/headline.py
	$(BIN)/python benchmarks/head_sweep.py
	$(BIN)/python benchmarks/regression.py

$(VENV)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -c constraints.txt torch
	$(BIN)/pip install --quiet -c constraints.txt -e .
	touch $@

$(VENV)/installed-dev: $(VENV)/installed
	$(BIN)/pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@
