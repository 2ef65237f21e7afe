PYTHON ?= python3
# The release that the tests and the published figures are for.
TORCH ?= torch==2.13.0
BIN := .venv/bin
PYTEST := CUDA_VISIBLE_DEVICES= OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q \
	-n logical --maxprocesses 4 --dist worksteal
SIMULATED := "$(CURDIR)/tests/gpu/simulated"
ON_GPU := HF_HUB_OFFLINE=1 PYTHONPATH="$(CURDIR)/src" $(PYTHON)
AS_ROOT := $(if $(filter 0,$(shell id -u)),,sudo)
# The most telling first.
GPU_TESTS := $(addprefix gpu-test-,steps kernels graphs paging tasks quantized command)
GPU_RACES := $(addprefix gpu-,dense quantized mixture)

.PHONY: demo test slow lint bench systems windows arm simulator browser allocators llama-cpp
.PHONY: gpu gpu-doctor gpu-tests $(GPU_TESTS) $(GPU_RACES)

demo: .venv/installed
	$(BIN)/python examples/demo.py

# Many tests start a process, and each would compile the package if it may not write bytecode.
test:
	$(MAKE) --jobs 3 lint allocators simulator
	$(BIN)/python -m compileall -q src
	$(PYTEST) --ignore tests/gpu --ignore tests/apple -m "not slow"
	PYTHONPATH=$(SIMULATED) $(PYTEST) tests/gpu
	PYTHONPATH=$(SIMULATED) SIMULATED_GPU=mps $(PYTEST) tests/apple

slow: .venv/installed-dev llama-cpp
	$(BIN)/python -m compileall -q src
	$(PYTEST) --ignore tests/gpu -m slow

# With the Python that has your GPU's PyTorch, pytest and Hypothesis. It needs no network.
# Each part has a process of its own, since one failed kernel ends all of a process's GPU work.
gpu:
	$(ON_GPU) -c "from snugfit.devices.registry import device_named; device_named('cuda')"
	$(MAKE) --keep-going --jobs 1 gpu-doctor gpu-tests $(GPU_RACES)

gpu-doctor:
	$(ON_GPU) -m snugfit doctor --device cuda

gpu-tests: $(GPU_TESTS)

$(GPU_TESTS): gpu-test-%:
	PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(ON_GPU) -m pytest -q --tb=short tests/gpu/test_$*.py

$(GPU_RACES): gpu-%:
	$(ON_GPU) benchmarks/gpu.py $*

simulator: .venv/installed
	PYTHONPATH=$(SIMULATED) $(BIN)/python -c "import simulator; simulator.require()"
	PYTHONPATH=$(SIMULATED) SIMULATED_GPU=mps $(BIN)/python -c "import simulator; simulator.require()"

# Windows under Wine, and Arm under qemu. JOB is one more command, such as "train MODEL DATA ...".
systems:
	$(MAKE) --keep-going --jobs 1 windows arm

windows arm: .venv/installed
	TORCH=$(TORCH) tests/system/emulated.sh $@ $(JOB)

# One apt can run at a time. Without these, the tests that preload them are skipped.
allocators: browser
	@/sbin/ldconfig -p | grep -q libmimalloc || ($(AS_ROOT) apt-get update -qq && \
		$(AS_ROOT) apt-get install -y -qq libjemalloc2 libtcmalloc-minimal4 '^libmimalloc[0-9.]+$$') || true

browser:
	@command -v chromium >/dev/null || command -v chromium-browser >/dev/null || \
		($(AS_ROOT) apt-get update -qq && $(AS_ROOT) apt-get install -y -qq chromium)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	for system in win32 darwin; do \
		$(BIN)/mypy --platform $$system --cache-dir .mypy_cache/$$system \
			src/snugfit/system/__init__.py || exit; \
	done
	$(BIN)/lint-imports

# DATA is a folder with gsm8k/ and banking77/, each with its train and test files, and sign_digits/
# with train/ and val/. The clips need espeak-ng.
bench: .venv/installed-dev
	$(BIN)/pip install --quiet matplotlib bitsandbytes
	mkdir -p build
	$(BIN)/python benchmarks/jobs.py build/jobs.json $(DATA)
	rm -rf build/tasks
	$(BIN)/python benchmarks/task_jobs.py $(DATA) build/tasks
	$(BIN)/python benchmarks/race.py build/race.jsonl --plot build/race.png
	$(BIN)/python benchmarks/paging.py

# The tests of GGUF files run llama.cpp, from here or from the path. Without it they are skipped.
llama-cpp: .venv/installed
	test -d .venv/llama.cpp || ! command -v micromamba > /dev/null || \
		micromamba create --quiet --yes --prefix "$(CURDIR)/.venv/llama.cpp" -c conda-forge llama.cpp

.venv/installed: pyproject.toml $(wildcard src/snugfit/kernels/*.c src/snugfit/native/*.[ch])
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "$(TORCH)"
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@
