PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest --quiet --numprocesses 2 --dist worksteal

.PHONY: demo test test-all test-lowest lint bench simulations

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@

demo: $(VENV)/.installed
	$(BIN)/python examples/demo.py

test: $(VENV)/.installed
	$(PYTEST) -m "not slow" $(TESTS)

test-all: $(VENV)/.installed
	$(PYTEST) --optimise $(TESTS)

test-lowest:
	mkdir -p .venv-lowest
	grep -oE '[a-z]+>=[0-9.]+' pyproject.toml | sed 's/>=/==/' > .venv-lowest/bounds.txt
	PIP_CONSTRAINT=$(CURDIR)/.venv-lowest/bounds.txt $(MAKE) test-all VENV=.venv-lowest

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Settings that pin OpenBLAS to an older kernel would slow the peers down.
bench: $(VENV)/.installed
	$(BIN)/python -m pip install --quiet --editable ".[bench]"
	for name in speed spellings jobs; do \
		env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python -m benchmarks.$$name || exit; \
	done

simulations: $(VENV)/.installed
	$(BIN)/python -m benchmarks.coverage
	$(BIN)/python -m benchmarks.bias
	$(BIN)/python -m benchmarks.worked_examples
	$(BIN)/python -m benchmarks.random_functions
	$(BIN)/python -m benchmarks.damage
