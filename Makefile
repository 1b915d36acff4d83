PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/pytest -q -n 2 --dist loadfile

.PHONY: quickstart test test-all test-gpu lint bench bench-gpu estimate

quickstart: $(VENV)/.installed
	$(BIN)/opd train --config quickstart --workdir runs/quickstart

test: $(VENV)/.installed-dev
	HF_HUB_OFFLINE=1 $(PYTEST) -m "not slow and not reference"

test-all: test $(VENV)/.installed-reference $(VENV)/gpu-compiler
	$(PYTEST) --dist load -m "slow or reference"

# On the accelerator that is there. With PY=python3 it uses that interpreter's packages, and installs nothing.
test-gpu: WORKERS = 4
test-gpu: $(if $(PY),,$(VENV)/.installed-dev $(VENV)/.installed-cuda)
	OPD_TEST_DEVICE=1 HF_HUB_OFFLINE=1 $(or $(PY),$(BIN)/python) -m pytest -q -n $(WORKERS) --dist loadfile \
		-m "kernels or not (slow or reference)" $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.installed-reference
	$(BIN)/python experiments/benchmark/compare.py $(ARGS)

# It needs no hub, data or PyTorch. With PY=python3 it uses that interpreter's packages, and installs nothing.
bench-gpu: MODEL = 8B
bench-gpu: RUN = PYTHONPATH=.:$$PYTHONPATH $(or $(PY),$(BIN)/python)
bench-gpu: $(if $(PY),,$(VENV)/.installed-cuda)
	$(RUN) experiments/benchmark/attention_kernels.py
	$(RUN) experiments/benchmark/mfu.py --model $(MODEL)
	$(RUN) experiments/benchmark/mfu.py --model 0.6B --teacher $(MODEL) --rank 0
	$(RUN) experiments/benchmark/mfu.py --model $(MODEL) --layers 8 --rank 0 --tokens 16384 --remat
	$(RUN) experiments/benchmark/mfu.py --model 3.5-9B --layers 8
	$(RUN) experiments/benchmark/mfu.py --model 30B-A3B --layers 4 --rank 0
	$(RUN) experiments/benchmark/decoding.py --model $(MODEL) $(ARGS)

estimate: $(VENV)/gpu-compiler
	PYTHONPATH=$(VENV)/gpu-compiler JAX_PLATFORMS=cpu JAX_SKIP_CUDA_CONSTRAINTS_CHECK=1 \
		$(BIN)/python experiments/benchmark/estimate.py $(ARGS)

# XLA's GPU compiler alone, which needs no GPU. The plugin's version is JAX's.
$(VENV)/gpu-compiler: $(VENV)/.installed-dev
	rm -rf $@
	jax=$$($(BIN)/python -c "import jaxlib; print(jaxlib.__version__)"); \
	$(BIN)/python -m pip install -q --no-deps --target $@ \
		jax-cuda12-pjrt==$$jax jax-cuda12-plugin==$$jax nvidia-cuda-nvcc-cu12 nvidia-cuda-runtime-cu12

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e .
	touch $@

$(VENV)/.installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e ".[$*]"
	touch $@
