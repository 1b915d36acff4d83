PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/pytest -q -n 2 --dist loadfile

.PHONY: quickstart test test-all test-gpu lint bench bench-gpu bench-tpu estimate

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

# These need no hub, data or PyTorch. With PY=python3 they use that interpreter's packages, and install nothing.
bench-gpu bench-tpu: MODEL = 8B
bench-gpu bench-tpu: RUN = PYTHONPATH=.:$$PYTHONPATH $(or $(PY),$(BIN)/python)
bench-gpu: $(if $(PY),,$(VENV)/.installed-cuda)
	$(RUN) experiments/benchmark/attention_kernels.py
	$(RUN) experiments/benchmark/mfu.py --model $(MODEL)
	$(RUN) experiments/benchmark/mfu.py --model 0.6B --teacher $(MODEL) --rank 0
	$(RUN) experiments/benchmark/mfu.py --model $(MODEL) --layers 8 --rank 0 --tokens 16384 --remat
	$(RUN) experiments/benchmark/mfu.py --model 3.5-9B --layers 8
	$(RUN) experiments/benchmark/mfu.py --model 30B-A3B --layers 4 --rank 0
	$(RUN) experiments/benchmark/decoding.py --model $(MODEL) $(ARGS)

# On a TPU VM of one host. After a failure it goes on, and fails at the end.
bench-tpu: $(if $(PY),,$(VENV)/.installed-tpu)
	@failed=0; for script in kernel_checks.py attention_kernels.py \
		"decoding.py --model $(MODEL) $(ARGS)" \
		"decoding.py --model olmo3-7B --layers 4 --rollouts 16 --prompt 8192" \
		"mfu.py --model $(MODEL) --remat" \
		"mfu.py --model $(MODEL) --layers 4 --rank 0 --tokens 16384 --remat" \
		"mfu.py --model 3.5-9B --layers 4" \
		"mfu.py --model 30B-A3B --layers 2 --rank 0"; \
	do echo "== $$script"; JAX_PLATFORMS=tpu,cpu $(RUN) experiments/benchmark/$$script || failed=1; done; exit $$failed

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
