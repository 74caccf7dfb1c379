PYTHON ?= python3
VENV ?= .venv
CUDA ?= cuda
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest -q

.PHONY: demo chat test test-long test-cuda test-gpu lint bench docs
.DELETE_ON_ERROR:

demo: $(VENV)/demo.installed
	$(BIN)/python examples/digits.py

chat: $(VENV)/chat.installed
	$(BIN)/popxl-chat $(ARGS)

test: $(VENV)/dev.installed
	$(PYTEST) -n 2 -m "not long"

test-long: $(VENV)/dev.installed
	$(PYTEST) -n 2 -m long $(TESTS)

test-cuda: $(VENV)/cuda.compiler
	JAX_PLATFORMS=cpu PYTHONPATH=$(VENV)/cuda-compiler $(PYTEST) -n 2 tests/targets/test_gpu_cuda.py

test-gpu: $(VENV)/dev.installed $(VENV)/$(CUDA).installed
	$(PYTEST) --gpu -m "not long" tests/ops tests/values tests/transforms tests/lowering \
		tests/addons tests/examples tests/models tests/random_programs tests/test_parallel_training.py

lint: $(VENV)/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/dev.installed
	$(BIN)/python -m benchmarks $(ROWS)

docs: $(VENV)/docs.installed
	$(BIN)/python docs/reference.py
	$(BIN)/python -m mkdocs build --strict
	@echo "Open build/site/index.html"

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# PINS holds further requirements, such as "jax==0.10.2".
$(VENV)/%.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]" $(PINS)
	touch $@

# XLA's CUDA compiler, without CUDA's libraries. In the environment itself, JAX would try to start it.
$(VENV)/cuda.compiler: $(VENV)/dev.installed
	version=$$($(BIN)/python -c "import jaxlib.version as v; print(v.__version__)") && \
	$(BIN)/python -m pip install --quiet --upgrade --no-deps --target $(VENV)/cuda-compiler \
		jax-cuda12-plugin==$$version jax-cuda12-pjrt==$$version \
		nvidia-cuda-nvcc-cu12 nvidia-cuda-runtime-cu12
	touch $@
