PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
READY := .venv/.ready

.PHONY: demo test test-slow test-exhaustive lint docs notebooks benchmark

demo: $(INSTALLED)
	$(BIN)/dmft demo

test: $(READY)
	$(BIN)/pytest -n 2 --dist worksteal -m "not slow and not exhaustive"

test-slow: $(READY)
	$(BIN)/pytest -n 2 --dist worksteal -m "slow and not exhaustive"
	$(BIN)/pytest -n 2 --dist worksteal -m "not slow and not exhaustive" --default-compiler tests/solvers/test_reference.py

test-exhaustive: $(READY)
	$(BIN)/pytest -n 2 --dist worksteal -m exhaustive

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(READY)
	$(BIN)/mkdocs build

notebooks: $(READY)
	$(BIN)/jupyter execute --inplace notebooks/*.ipynb

benchmark: $(READY)
	for name in device first_answer one_layer depth width adam gradients scale memory capacity; do $(BIN)/python -m benchmarks.$$name || exit; done

$(INSTALLED): pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "dmft needs Python 3.11 or later: run make PYTHON=path/to/python")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(READY): $(INSTALLED)
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@
