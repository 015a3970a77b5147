PYTHON ?= python3
VENV ?= .venv
PROMPT ?= Explain in two sentences why the sky is blue.

BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --constraint constraints.txt
NATIVE := $(shell find boostr tests -name '*.cpp' -o -name '*.h')

.PHONY: run test test-builds test-emulated test-sanitized test-triton lint format

run: $(VENV)/installed
	$(BIN)/boostr generate "$(PROMPT)"

test: $(VENV)/installed
	$(BIN)/python -m pytest -q

# NEON and older x86 under QEMU, the AVX-512 tiling emulated, the sanitizers, and GPU builds.
test-builds: $(VENV)/installed
	$(MAKE) -j2 test-emulated test-sanitized test-triton

test-emulated: $(VENV)/installed
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -m toolchain -k 'not sanitizers and not triton'

test-sanitized: $(VENV)/installed
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -m toolchain -k sanitizers

test-triton: $(VENV)/installed
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -m toolchain -k triton

lint: $(VENV)/linters
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)
	$(BIN)/lint-imports

format: $(VENV)/linters
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(NATIVE)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# Editable, so Python changes apply at once; a change to the C++ builds it again.
$(VENV)/installed: pyproject.toml constraints.txt CMakeLists.txt $(NATIVE) | $(BIN)/python
	$(INSTALL) "$$(grep '^torch==' constraints.txt)"
	$(INSTALL) --editable '.[test]'
	touch $@

$(VENV)/linters: $(VENV)/installed
	$(INSTALL) ruff mypy clang-format import-linter
	touch $@
