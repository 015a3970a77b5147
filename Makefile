PYTHON ?= python3
VENV ?= .venv
PROMPT ?= Explain in two sentences why the sky is blue.

BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --constraint constraints.txt
NATIVE := $(shell find boostr tests -name '*.cpp' -o -name '*.h')
IF_CHANGED := OMP_NUM_THREADS=1 .ci/if-changed
BUILD_TESTS := $(BIN)/python -m pytest -q -m toolchain -k
CPU_INPUTS := constraints.txt CMakeLists.txt boostr/ops boostr/runtime ':!boostr/*/cuda/*' \
	tests/native tests/ops/cpu
GPU_INPUTS := constraints.txt boostr/ops boostr/runtime ':!boostr/*/cpu/*' tests/ops/cuda

.PHONY: run serve test test-builds test-emulated test-sanitized test-triton lint format

run: $(VENV)/installed
	$(BIN)/boostr generate "$(PROMPT)"

# For example: make serve FLAGS="--model weights/tiny-llama --port 8080"
serve: $(VENV)/serving
	$(BIN)/boostr serve $(FLAGS)

# Two at a time. Most tests use one thread, so idle threads should sleep.
test: $(VENV)/tools
	OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -q -n 2 --dist worksteal

# NEON and older x86 under QEMU, the AVX-512 tiling emulated, the sanitizers, and GPU builds.
# Each is skipped if its inputs are those that last passed.
test-builds: $(VENV)/tools
	$(MAKE) -j2 --output-sync=target test-emulated test-sanitized test-triton

test-emulated: $(VENV)/tools
	$(IF_CHANGED) emulated $(CPU_INPUTS) -- $(BUILD_TESTS) 'not sanitizers and not triton'

test-sanitized: $(VENV)/tools
	$(IF_CHANGED) sanitized $(CPU_INPUTS) -- $(BUILD_TESTS) sanitizers

test-triton: $(VENV)/tools
	$(IF_CHANGED) triton $(GPU_INPUTS) -- $(BUILD_TESTS) triton

lint: $(VENV)/tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)
	$(BIN)/lint-imports

format: $(VENV)/tools
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(NATIVE)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# Editable, so Python changes apply at once; a change to the C++ builds it again.
$(VENV)/installed: pyproject.toml constraints.txt CMakeLists.txt $(NATIVE) | $(BIN)/python
	$(INSTALL) "$$(grep '^torch==' constraints.txt)"
	$(INSTALL) --editable .
	touch $@

$(VENV)/serving: $(VENV)/installed
	$(INSTALL) fastapi uvicorn prometheus-client llguidance jsonschema gguf
	touch $@

# What the tests and the linters need, which is most of the download.
$(VENV)/tools: $(VENV)/installed
	$(INSTALL) --requirement constraints.txt
	touch $@
