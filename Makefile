PYTHON ?= python3
VENV ?= .venv
LENS_4 ?= .venv-lens-4
WORKERS ?= 2
BIN := $(VENV)/bin
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -n $(WORKERS) --dist loadfile

.PHONY: demo test test-slow test-lens-4 test-slurm benchmark

demo: $(VENV)/installed
	$(BIN)/interp run

test: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(PYTEST) -m 'not slow and not slurm and not lens4'

test-slow: $(VENV)/installed-dev
	$(PYTEST) -m slow

test-lens-4: $(VENV)/installed-dev $(LENS_4)/installed
	$(LENS_4)/bin/pip install --quiet --no-deps --force-reinstall ./transformer-lens-4
	OMP_NUM_THREADS=1 LENS_4_BIN=$(abspath $(LENS_4))/bin $(BIN)/pytest -m lens4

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

$(LENS_4)/installed: transformer-lens-4/pyproject.toml transformer-lens-4/constraints.txt
	$(PYTHON) -m venv $(LENS_4)
	$(LENS_4)/bin/pip install --quiet -c constraints.txt torch
	$(LENS_4)/bin/pip install --quiet -c transformer-lens-4/constraints.txt ./transformer-lens-4
	touch $@
