# Every target sets up what it needs in .venv.
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
# Many tests start an interpreter, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-systems test-versions test-latest lint docs bench

demo: $(VENV)/demo.installed
	@$(BIN)/python examples/demo.py

test: $(VENV)/test.installed
	$(BIN)/python -m pytest -q -n auto --dist worksteal -m "not slow"

test-systems: $(VENV)/test.installed
	PYTHON=$(PYTHON) VENV=$(VENV) tests/systems/run

test-versions:
	PYTHON=$(PYTHON) tests/versions

# The newest release of every outside system and tool, in place of .ci/pins.txt.
test-latest:
	rm -rf .systems/venv-latest
	$(MAKE) lint docs test test-systems LATEST=1 VENV=.systems/venv-latest

lint: $(VENV)/test.installed $(VENV)/lint.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/docs.installed
	$(BIN)/python -m docs.site

bench: $(VENV)/bench.installed
	$(BIN)/python -m benchmarks $(BENCH)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# pip 25.1 is the first that reads dependency groups.
$(VENV)/%.installed: pyproject.toml .ci/pins.txt | $(BIN)/python
	$(BIN)/python -m pip install -qq "pip>=25.1"
	$(BIN)/python -m pip install -qq --no-compile -e . --group $* $(if $(LATEST),,-c .ci/pins.txt)
	@touch $@
