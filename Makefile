PYTHON ?= python3
# The release that the tests and the published figures are for.
TORCH ?= torch==2.13.0
BIN := .venv/bin
PYTEST := CUDA_VISIBLE_DEVICES= OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q \
	-n logical --maxprocesses 4 --dist worksteal
SIMULATED := "$(CURDIR)/tests/gpu/simulated"
ON_GPU := HF_HUB_OFFLINE=1 PYTHONPATH="$(CURDIR)/src" $(PYTHON)
AS_ROOT := $(if $(filter 0,$(shell id -u)),,sudo)

.PHONY: demo test slow gpu card browser lint bench

demo: .venv/installed
	$(BIN)/python examples/demo.py

# Many tests start a process, and each would compile the package if it may not write bytecode.
test:
	$(MAKE) --jobs 3 lint browser card
	$(BIN)/python -m compileall -q src
	$(PYTEST) --ignore tests/gpu -m "not slow"
	PYTHONPATH=$(SIMULATED) $(PYTEST) tests/gpu

slow: .venv/installed-dev
	$(BIN)/python -m compileall -q src
	$(PYTEST) --ignore tests/gpu -m slow

# With the Python that has your GPU's PyTorch, pytest and Hypothesis. It needs no network.
gpu:
	$(ON_GPU) -c "from snugfit.devices.choice import device_named; device_named('cuda')"
	$(ON_GPU) -m pytest -q tests/gpu
	$(ON_GPU) benchmarks/gpu.py

card: .venv/installed
	PYTHONPATH=$(SIMULATED) $(BIN)/python -c "import card; card.require()"

browser:
	@command -v chromium >/dev/null || command -v chromium-browser >/dev/null || \
		($(AS_ROOT) apt-get update -qq && $(AS_ROOT) apt-get install -y -qq chromium)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/installed
	$(BIN)/pip install --quiet matplotlib
	mkdir -p build
	$(BIN)/python benchmarks/race.py build/race.jsonl --plot build/race.png
	$(BIN)/python benchmarks/paging.py

.venv/installed: pyproject.toml src/snugfit/runtime/twister.c
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "$(TORCH)"
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@
