PYTHON ?= python3
VENV ?= .venv
CUDA ?= cuda
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest -q

.PHONY: demo chat test test-long test-cuda test-gpu gpu-check lint bench docs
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
	JAX_PLATFORMS=cpu PYTHONPATH=$(VENV)/cuda-compiler $(PYTEST) -n 2 \
		tests/targets/test_gpu_budgets.py tests/targets/test_gpu_cuda.py

test-gpu: $(VENV)/dev.installed $(VENV)/$(CUDA).installed
	$(PYTEST) --gpu -m "not long" tests/ops tests/values tests/transforms tests/lowering \
		tests/addons tests/examples tests/models tests/random_programs tests/test_parallel_training.py
	$(PYTEST) --gpu tests/targets/test_gpu.py tests/targets/test_gpu_attention.py \
		tests/targets/test_gpu_prefetch.py

# It installs nothing, so it takes the environment's Python only if that is there.
gpu-check:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) -m benchmarks.gpu_check $(ARGS)

lint: $(VENV)/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/bench.installed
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
# Where a release of JAX has no plugin yet, the newest that has one is installed beside it.
BESIDE := $(BIN)/python -m pip install --quiet --no-deps --target $(VENV)/cuda-compiler
version_of = $$(PYTHONPATH=$(VENV)/cuda-compiler $(BIN)/python -c \
	"import importlib.metadata as m; print(m.version('$(1)'))")
$(VENV)/cuda.compiler: $(VENV)/dev.installed
	rm -rf $(VENV)/cuda-compiler
	own=$(call version_of,jaxlib) && \
	$(BESIDE) "jax-cuda12-plugin<=$$own" "jax-cuda12-pjrt<=$$own" \
		nvidia-cuda-nvcc-cu12 nvidia-cuda-runtime-cu12 && \
	found=$(call version_of,jax-cuda12-plugin) && \
	if [ $$found != $$own ]; then $(BESIDE) jax==$$found jaxlib==$$found; fi
	touch $@
