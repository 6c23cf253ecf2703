PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
PYTEST := $(BIN)/python -m pytest -q --disable-warnings
OLDEST_LIGHTNING := $(shell sed -n 's/^ *"lightning>=\(.*\)",/\1/p' pyproject.toml)

.PHONY: demo test test-slow test-oldest lint reference gpu-check field

demo: $(VENV)/.base
	$(BIN)/lightning-prof dagger --dirpath runs/demo

test: $(VENV)/.dev
	$(PYTEST) -n 2 -m "not slow and not gpu"

# One at a time, since many of these profile real time and would see each other's load.
test-slow: $(VENV)/.dev
	$(PYTEST) -m "slow and not gpu"

test-oldest: $(VENV)/.dev
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target $(VENV)/oldest \
		lightning==$(OLDEST_LIGHTNING) pytorch-lightning==$(OLDEST_LIGHTNING)
	PYTHONPATH=$(abspath $(VENV)/oldest) $(PYTEST) -n 2 -m "not slow and not gpu" tests/callbacks

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

reference: $(VENV)/.dev
	$(BIN)/python docs/generate_reference.py

# On a machine that has its own torch, pytest and this package's dependencies: make gpu-check GPU_PYTHON=python3
GPU_PYTHON ?= $(BIN)/python
gpu-check: $(if $(filter $(BIN)/python,$(GPU_PYTHON)),$(VENV)/.dev)
	$(GPU_PYTHON) -c "import sys, torch; torch.cuda.is_available() or sys.exit('make gpu-check needs a CUDA device.')"
	$(GPU_PYTHON) -m pytest -q -m gpu $$(grep -rl --include='test_*.py' 'mark\.gpu' tests)
	PYTHONPATH=. $(GPU_PYTHON) benchmarks/overhead.py --cuda

field: .venv-field/.installed
	.venv-field/bin/python benchmarks/field/score.py $(FIELD)

# litgpt asks for older versions of two libraries than the others do, and runs with the newer ones.
.venv-field/.installed: benchmarks/field/requirements.txt
	$(PYTHON) -m venv .venv-field
	.venv-field/bin/python -m pip install --quiet --requirement $< --editable .
	.venv-field/bin/python -m pip install --quiet --no-deps litgpt==0.5.13
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

$(VENV)/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable ".[dev,hf,minihack]"
	touch $@ $(VENV)/.base
