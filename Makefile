# Every target sets up what it needs in .venv.
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test test-systems test-versions lint bench

demo: $(VENV)/demo.installed
	@$(BIN)/python examples/demo.py

test: $(VENV)/test.installed
	$(BIN)/python -m pytest -q

test-systems: $(VENV)/test.installed
	PYTHON=$(PYTHON) tests/systems/run

test-versions:
	PYTHON=$(PYTHON) tests/versions

lint: $(VENV)/test.installed $(VENV)/lint.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/bench.installed
	$(BIN)/python -m benchmarks $(BENCH)
	$(if $(BENCH),,$(BIN)/python benchmarks/simulate.py)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# pip 25.1 is the first that reads dependency groups.
$(VENV)/%.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -qq "pip>=25.1"
	$(BIN)/python -m pip install -qq -e . --group $*
	@touch $@
