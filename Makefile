PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: quickstart test lint bench

quickstart: $(VENV)/with-examples
	MPLBACKEND=Agg $(BIN)/python notebooks/quickstart.py

test: $(VENV)/with-test
	$(BIN)/pytest -n auto --dist loadgroup --maxprocesses 4 $(ARGS)

lint: $(VENV)/with-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: $(VENV)/with-bench
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# Each stamp file records that one extra is installed.
$(VENV)/with-%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@
