PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bench docs
.DELETE_ON_ERROR:

demo: .venv/demo.installed
	$(BIN)/python examples/digits.py

test: .venv/dev.installed
	$(BIN)/python -m pytest -n 2 -q

lint: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/dev.installed
	$(BIN)/python -m benchmarks $(ROWS)

docs: .venv/dev.installed
	$(BIN)/python docs/op_reference.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/%.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
