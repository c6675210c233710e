PYTHON ?= python3
VENV ?= .venv
LENS_4 ?= .venv-lens-4
WORKERS ?= 2
BIN := $(VENV)/bin
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -n $(WORKERS) --dist loadfile --no-loadscope-reorder

.PHONY: demo test lint test-quick test-slow test-lens-4 test-slurm docs benchmark

demo: $(VENV)/installed
	$(BIN)/interp run

test: lint test-quick

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test-quick: $(VENV)/installed-dev
	$(PYTEST) -m 'not slow and not slurm and not lens4'

# The quick tests check tensors' shapes at run time. The others do without, to save a third of their time.
test-slow: $(VENV)/installed-dev
	JAXTYPING_DISABLE=1 $(PYTEST) -m slow

test-lens-4: $(VENV)/installed-dev $(LENS_4)/installed
	$(LENS_4)/bin/pip install --quiet --no-deps --force-reinstall ./transformer-lens-4
	JAXTYPING_DISABLE=1 OMP_NUM_THREADS=1 LENS_4_BIN=$(abspath $(LENS_4))/bin $(BIN)/pytest -m lens4 tests/package/test_transformer_lens_4.py

test-slurm: $(VENV)/installed-dev
	$(BIN)/pytest -m slurm

docs: $(VENV)/installed-dev
	$(BIN)/mkdocs build --strict

benchmark: $(VENV)/installed-dev $(LENS_4)/installed
	$(BIN)/python benchmarks/run.py
	$(BIN)/python benchmarks/architectures.py
	$(BIN)/python benchmarks/lens_4.py $(LENS_4)/bin/python
	$(BIN)/python benchmarks/few_shot.py
	$(BIN)/python benchmarks/headline.py
	$(BIN)/python benchmarks/neurons.py
	$(BIN)/python benchmarks/head_sweep.py
	$(BIN)/python benchmarks/regression.py
	$(BIN)/python benchmarks/readers.py

$(VENV)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -c constraints.txt torch
	$(BIN)/pip install --quiet -c constraints.txt -e .
	touch $@

$(VENV)/installed-dev: $(VENV)/installed
	$(BIN)/pip install --quiet -c constraints.txt -e '.[dev,docs]'
	touch $@

$(LENS_4)/installed: transformer-lens-4/pyproject.toml transformer-lens-4/constraints.txt
	$(PYTHON) -m venv $(LENS_4)
	$(LENS_4)/bin/pip install --quiet -c constraints.txt torch
	$(LENS_4)/bin/pip install --quiet -c transformer-lens-4/constraints.txt ./transformer-lens-4
	touch $@
