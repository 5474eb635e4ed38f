PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
# `make test VENV=` and `make bench VENV=` install nothing, and use the packages of $(PYTHON).
RUN = $(if $(VENV),$(BIN)/python,$(PYTHON))

.PHONY: quickstart test lint bench docs notebooks

quickstart: $(VENV)/with-examples
	MPLBACKEND=Agg $(BIN)/python notebooks/quickstart.py

PYTEST = $(RUN) -m pytest -q -n auto --maxprocesses 4 --dist loadgroup $(ARGS)

test: $(VENV:%=%/with-test)
	$(PYTEST) -m logic --quick-compile
	$(PYTEST) -m "not logic"

lint: $(VENV)/with-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/python -m tests.manual
	$(BIN)/mypy --config-file= --ignore-missing-imports --check-untyped-defs --follow-imports=silent build/manual
	$(BIN)/pyright --pythonpath $(BIN)/python build/manual

bench: $(VENV:%=%/with-bench)
	$(RUN) -m benchmarks $(ARGS)

docs: $(VENV)/with-docs
	$(BIN)/mkdocs build --strict

# With ARGS=--inplace, the notebooks keep their new outputs.
notebooks: $(VENV)/with-notebooks
	ls notebooks/*.ipynb | xargs -n 1 -P 2 $(BIN)/jupyter-execute $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# Each stamp file records that one extra is installed.
$(VENV)/with-%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@
