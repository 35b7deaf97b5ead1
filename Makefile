# make run        builds build/moekit, then times and checks a real model's layer on the best device here
# make test       builds everything and runs the tests
# make test-vllm  tests the vLLM plugin, in an environment of its own, .venv-vllm
# make lint       checks the format, then runs clang-tidy, ruff and mypy
# make format     rewrites the sources in the project's format
# make test-asan, make test-tsan and make fuzz use the sanitizers: see docs/testing.md
#
# Each installs what it lacks: Debian or Ubuntu packages, and Python packages in .venv.

# More options for CMake, such as -DMOEKIT_CUDA=OFF.
CMAKE_ARGS ?=
# An environment other than .venv is used as it is.
VENV ?= .venv
# For `make fuzz`: the seconds of each fuzzer, and which to run if not all.
FUZZ_SECONDS ?= 600
FUZZERS ?=

PYTHON := $(abspath $(VENV))/bin/python

.NOTPARALLEL:
.PHONY: program run build test test-vllm test-asan test-tsan fuzz lint format clean test-tools sanitizer-tools lint-tools

program:
	@bash scripts/install_packages.sh program
	cmake --preset default $(CMAKE_ARGS)
	cmake --build build --target moekit_program

run: program
	build/moekit bench --model qwen3_30b --tokens 1,8,64

build: test-tools
	cmake --preset test -DPython_EXECUTABLE="$(PYTHON)" $(CMAKE_ARGS)
	cmake --build build

test: build
	ctest --test-dir build --output-on-failure
	PYTHONPATH="$(CURDIR)/build/python" "$(PYTHON)" -m pytest

test-vllm: build
	"$(PYTHON)" scripts/make_vllm_venv.py .venv-vllm
	PYTHONPATH="$(CURDIR)/build/python" .venv-vllm/bin/python -m pytest tests/python/test_vllm_*.py

test-asan: sanitizer-tools
	cmake --preset asan
	cmake --build build-asan
	ctest --preset asan

test-tsan: sanitizer-tools
	cmake --preset tsan
	cmake --build build-tsan --target moekit_tests
	ctest --preset tsan

fuzz: sanitizer-tools
	cmake --preset asan
	cmake --build build-asan --target fuzzers
	bash tests/fuzz/run.sh $(FUZZ_SECONDS) $(FUZZERS)

lint: build lint-tools
	bash scripts/lint.sh check "$(PYTHON)"

format: lint-tools
	bash scripts/lint.sh format "$(PYTHON)"

clean:
	rm -rf build build-asan build-tsan build-shared build-without-cuda

test-tools:
	@bash scripts/install_packages.sh program test python
	@$(if $(filter .venv,$(VENV)),python3 scripts/make_venv.py test)

sanitizer-tools:
	@bash scripts/install_packages.sh program test sanitizers

lint-tools:
	@bash scripts/install_packages.sh lint python
	@$(if $(filter .venv,$(VENV)),python3 scripts/make_venv.py dev)
