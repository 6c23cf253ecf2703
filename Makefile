PYTHON ?= python3
NEWEST_PYTHON ?= python3.15
VENV ?= .venv
WORKERS ?= 2
# Many slow tests mostly wait, so three keep two cores busy.
WAITING_WORKERS ?= 3
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
# The newest torch brings gigabytes of CUDA libraries, which uv fetches side by side.
UV_INSTALL = $(BIN)/uv pip install --quiet --python $(BIN)/python
PYTEST = $(BIN)/python -m pytest -q --disable-warnings
QUICK := not slow and not real_time and not gpu
OLDEST_LIGHTNING := $(shell sed -n 's/^ *"lightning>=\(.*\)",/\1/p' pyproject.toml)
# The tests of what leans on CPython's frames, bytecode, monitoring and garbage collector.
INTERNALS := tests/hooks tests/sampler tests/callbacks/test_windows.py tests/step/test_record.py \
	tests/callbacks/test_leaks.py tests/memory/test_owners.py tests/memory/test_attributes.py

# Python compiles only what is imported, which is quicker than pip compiling all. It must be able to keep the result.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-real-time test-oldest test-newest test-newest-python lint reference gpu-check field

demo: $(VENV)/.base
	$(BIN)/lightning-prof dagger --dirpath runs/demo

test: $(VENV)/.dev
	$(PYTEST) -n $(WORKERS) --dist worksteal -m "$(QUICK)"

test-slow: $(VENV)/.dev
	$(PYTEST) -n $(WAITING_WORKERS) --dist worksteal -m "slow and not gpu"

# One at a time, since they would see each other's load.
test-real-time: $(VENV)/.dev
	$(PYTEST) -m real_time

test-oldest: $(VENV)/.dev
	$(BIN)/python -m pip install --quiet --no-compile --no-deps --upgrade --target $(VENV)/oldest \
		lightning==$(OLDEST_LIGHTNING) pytorch-lightning==$(OLDEST_LIGHTNING)
	PYTHONPATH=$(abspath $(VENV)/oldest) $(PYTEST) -n $(WORKERS) -m "$(QUICK)" tests/callbacks

# Each run takes the latest release of every library.
test-newest: BIN := .venv-newest/bin
test-newest: .venv-newest/bin/uv
	$(UV_INSTALL) --upgrade --editable ".[dev,hf]"
	$(BIN)/python -m pip list | grep -E '^(torch|lightning) '
	$(PYTEST) -n $(WORKERS) --dist worksteal -m "$(QUICK)"

# torchrl has no build for this Python. `make test` checks its hooks.
test-newest-python: BIN := .venv-newest-python/bin
test-newest-python: .venv-newest-python/.installed
	$(PYTEST) -n $(WAITING_WORKERS) --dist worksteal -m "not real_time and not gpu" -k "not torchrl" $(INTERNALS)
	$(PYTEST) -m real_time $(INTERNALS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

reference: $(VENV)/.dev
	$(BIN)/python docs/generate_reference.py

# On a machine that has its own torch, pytest and this package's dependencies: make gpu-check GPU_PYTHON=python3
GPU_PYTHON ?= $(BIN)/python
GPU_RESULTS ?= gpu-check.txt
gpu-check: SHELL := bash
gpu-check: .SHELLFLAGS := -o pipefail -c
gpu-check: $(if $(filter $(BIN)/python,$(GPU_PYTHON)),$(VENV)/.dev)
	$(GPU_PYTHON) -c "import sys, torch; torch.cuda.is_available() or sys.exit('make gpu-check needs a CUDA device.'); \
		print(torch.cuda.get_device_name(), 'torch', torch.__version__, 'Python', sys.version)" | tee $(GPU_RESULTS)
	{ $(GPU_PYTHON) -m pytest -v -m gpu $$(grep -rl --include='test_*.py' 'mark\.gpu' tests); tests=$$?; \
		PYTHONPATH=.:$$PYTHONPATH $(GPU_PYTHON) benchmarks/overhead/tiny_step.py --cuda && exit $$tests; } 2>&1 | tee -a $(GPU_RESULTS)

field: .venv-field/.installed
	.venv-field/bin/python benchmarks/field/score.py $(FIELD)

# litgpt asks for older versions of two libraries than the others do, and runs with the newer ones. So do Tianshou,
# for pandas, and d3rlpy, for Gymnasium. fastai asks for torchvision and spaCy, which its tabular part does not use.
.venv-field/.installed: benchmarks/field/requirements.txt
	$(PYTHON) -m venv .venv-field
	.venv-field/bin/python -m pip install --quiet --requirement $< --editable .
	.venv-field/bin/python -m pip install --quiet --no-deps litgpt==0.5.13 fastai==2.8.12 tianshou==2.1.0 d3rlpy==2.8.1
	touch $@

.venv-newest/bin/uv:
	$(PYTHON) -m venv .venv-newest
	.venv-newest/bin/python -m pip install --quiet uv

.venv-newest-python/.installed: BIN := .venv-newest-python/bin
.venv-newest-python/.installed: pyproject.toml constraints.txt tests/requirements-newest-python.txt
	$(NEWEST_PYTHON) -m venv --clear .venv-newest-python
	$(BIN)/python -m pip install --quiet --constraint constraints.txt uv
	$(UV_INSTALL) --constraint constraints.txt --editable . --requirement tests/requirements-newest-python.txt
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

$(VENV)/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --no-compile --editable ".[dev,hf,minihack]"
	touch $@ $(VENV)/.base
