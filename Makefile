# Every target sets up .venv and whatever else it needs, and rebuilds only what changed.
#
#   make run      benchmark the hardware present, then generate text with a patched model
#   make test     run all C++ and Python tests; compiles the CUDA code wherever nvcc exists
#   make sanitize run the CPU's C++ tests under AddressSanitizer and UndefinedBehaviorSanitizer
#   make fuzz     fuzz the C ABI under both, for ten minutes
#   make lint     run clang-format, clang-tidy, ruff and mypy
#   make format   reformat all code
#   make pack     fill dist/ with what a GPU machine with no network needs; see dist/run
#   make clean    remove the builds, but not .venv

PYTHON ?= python3
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
WERROR ?= OFF
CMAKE_ARGS ?=
PYTEST_ARGS ?= --numprocesses auto --maxprocesses 8
FUZZ_ARGS ?= -max_total_time=600

BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)

# Packages are installed without bytecode, so each test process would compile PyTorch's anew.
unexport PYTHONDONTWRITEBYTECODE

NVCC := $(shell command -v $${CUDACXX:-nvcc})
GPU := $(shell nvidia-smi -L 2>/dev/null | grep -m1 ^GPU)
TEST_BUILD := build/$(if $(NVCC),cuda,cpu)
RUN_BUILD := $(if $(GPU),$(TEST_BUILD),build/cpu)

CODE = $(shell find include src python tests examples \
  -name '*.c' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh' -o -name '*.h' -o -name '*.hpp')

# $(call configure,folder,whether to build the tests)
configure = $(BIN)/cmake -S . -B $(1) -G Ninja --log-level=NOTICE \
  -DTREADLE_CUDA=$(if $(filter build/cuda,$(1)),ON,OFF) -DTREADLE_TESTS=$(2) \
  -DTREADLE_WERROR=$(WERROR) -DTREADLE_PYTHON=ON -DPython_EXECUTABLE=$(BIN)/python $(CMAKE_ARGS)
build = $(call configure,$(1),$(2)) && $(BIN)/cmake --build $(1) --parallel $(JOBS)

# $(call sanitized,folder,whether it is for the fuzzer)
sanitized = CC=clang CXX=clang++ $(BIN)/cmake -S . -B $(1) -G Ninja --log-level=NOTICE \
  -DCMAKE_BUILD_TYPE=None -DTREADLE_CUDA=OFF -DTREADLE_TESTS=ON -DTREADLE_SANITIZE=ON \
  -DTREADLE_FUZZ=$(2) $(CMAKE_ARGS) && $(BIN)/cmake --build $(1) --parallel $(JOBS)

.PHONY: run test sanitize fuzz lint format pack clean test-build
.NOTPARALLEL:

# The table needs only NumPy, so it comes before PyTorch is installed.
run: .venv/has-build
	$(call build,$(RUN_BUILD),OFF)
	$(BIN)/treadle bench --quick
	@$(MAKE) --no-print-directory --silent .venv/has-transformers
	$(BIN)/python examples/generate.py

test: test-build .venv/has-test
	$(BIN)/ctest --test-dir $(TEST_BUILD) --output-on-failure --no-tests=error --parallel $(JOBS)
	$(BIN)/pytest $(PYTEST_ARGS)

test-build: .venv/has-build
	$(call build,$(TEST_BUILD),ON)

# Idle OpenMP threads would otherwise spin.
sanitize fuzz: export OMP_WAIT_POLICY := passive

# Three exhaustive tests of GPU schedules would take as long as all the others.
sanitize: export GTEST_FILTER := -DecodingDivision.EveryRow*:HopperSchedule.CoversEveryScore*
sanitize: .venv/has-build
	$(call sanitized,build/sanitize,OFF)
	$(BIN)/ctest --test-dir build/sanitize --output-on-failure --no-tests=error --parallel $(JOBS)

fuzz: .venv/has-build
	$(call sanitized,build/fuzz,ON) --target treadle_fuzzer
	cd build/fuzz/tests/fuzz && mkdir -p corpus && \
	  head -c 512000 /dev/urandom | split -a 3 -b 512 - corpus/random_ && \
	  ./treadle_fuzzer -max_len=512 -len_control=0 -timeout=20 $(FUZZ_ARGS) corpus

# clang-tidy cannot parse current CUDA, so .cu files are held to nvcc's warnings by WERROR=ON.
# Its analyzer is kept shallow, or it would take longer than all other checks together.
lint: .venv/has-lint
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy
	@clang-format --dry-run --Werror $(CODE)
	$(call configure,$(TEST_BUILD),ON)
	run-clang-tidy -p $(TEST_BUILD) -j $(JOBS) -quiet -extra-arg=-Wno-unknown-warning-option \
	  -extra-arg=-Wreserved-identifier \
	  $(addprefix -extra-arg=,-Xclang -analyzer-config -Xclang mode=shallow) '\.(c|cpp|cxx)$$'

format: .venv/has-lint
	$(BIN)/ruff format
	$(BIN)/ruff check --select I --fix
	@clang-format -i $(CODE)

pack: test-build
	rm -rf dist && mkdir -p dist/bin
	tar -c --exclude=__pycache__ pyproject.toml python/treadle tests/python examples \
	  $(wildcard *.md docs) | tar -x -C dist
	cp $(TEST_BUILD)/tests/cpp/treadle_*_tests dist/bin
	cp $(TEST_BUILD)/examples/decoder/treadle_decoder* dist/examples/decoder
	strip dist/bin/* dist/python/treadle/*.so* dist/examples/decoder/treadle_decoder*
	cp tools/run_packed.sh dist/run
	cp tools/sanitize.py dist
	@du -sh dist

clean:
	rm -rf build dist python/treadle/*.so*

$(BIN)/python:
	$(PYTHON) -m venv .venv

# Installs the checkout in place with the build tools and one more of its extras. The builds above
# supply its two libraries.
.venv/has-%: pyproject.toml | $(BIN)/python
	@echo "Installing treadle[$*] in .venv"
	@$(BIN)/pip install --quiet --no-compile --editable '.[build,$*]' \
	  $(addprefix --config-settings=,wheel.cmake=false wheel.py-api=py3 editable.mode=inplace)
	@touch $@ .venv/has-build
