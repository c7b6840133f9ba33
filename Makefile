# Each target makes the environment that it needs. TORCH=torch==2.16.0 VENV=.venv-2.16 picks another release.
PYTHON ?= python3
TORCH ?= torch==2.13.0
VENV ?= .venv
CUDA_TORCH ?= torch==2.16.0
CUDA_VENV ?= .venv-cuda
BIN := $(VENV)/bin

.PHONY: demo test test-cuda gpu-check lint bench

demo: $(VENV)/.installed
	$(BIN)/onerank demo

test: $(VENV)/.installed-test
	$(BIN)/python -m pytest -n 2 --dist loadfile

test-cuda:  # $(PYTHON) needs a CUDA build of torch, pytest and onerank, but no GPU
	tests/cuda/run $(PYTHON) -m pytest tests/cuda -n 2

gpu-check:  # $(PYTHON) needs a CUDA build of torch and a GPU, and nothing is installed
	$(PYTHON) tests/cuda/check.py

lint: $(VENV)/.installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.installed-bench $(CUDA_VENV)/.installed-cuda
	$(BIN)/python -m compileall -q src  # as pip does for any install but an editable one
	$(BIN)/python benchmarks/run.py --cuda-python $(CUDA_VENV)/bin/python

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet '$(TORCH)' --editable .
	touch $@

$(CUDA_VENV)/.installed-cuda: $(VENV)/.installed  # for the parts that need a CUDA build
	$(BIN)/pip install --quiet uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(CUDA_VENV)
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(CUDA_VENV) '$(CUDA_TORCH)' torchao --editable .
	touch $@

$(VENV)/.installed-%: $(VENV)/.installed
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@
