PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest -q

.PHONY: demo chat test test-long lint bench docs
.DELETE_ON_ERROR:

demo: $(VENV)/demo.installed
	$(BIN)/python examples/digits.py

chat: $(VENV)/chat.installed
	$(BIN)/python examples/chat.py $(ARGS)

test: $(VENV)/dev.installed
	$(PYTEST) -n 2 -m "not long"

test-long: $(VENV)/dev.installed
	$(PYTEST) -n 2 -m long

lint: $(VENV)/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/dev.installed
	$(BIN)/python -m benchmarks $(ROWS)

docs: $(VENV)/dev.installed
	$(BIN)/python docs/op_reference.py

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# PINS holds further requirements, such as "jax==0.10.2".
$(VENV)/%.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]" $(PINS)
	touch $@
