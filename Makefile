# Every target sets up .venv and whatever else it needs, and rebuilds only what changed.
#
#   make run      benchmark the hardware present, then generate text with a patched model
#   make test     run all C++ and Python tests; compiles the CUDA code wherever nvcc exists
#   make sanitize run the CPU's C++ and Python tests under AddressSanitizer and UndefinedBehaviorSanitizer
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

# The sanitizers see the Python tests of the operations and the bindings, but not of what is built
# on them. A test is skipped at its first array of more than SANITIZE_BYTES, unless that is empty.
NOT_SANITIZED := bench* compat* decoder* distributed leaks loading manual *models reference* \
  *torch* training transformers*
SANITIZE_TESTS ?= tests/python $(NOT_SANITIZED:%=--ignore-glob='*/test_%.py')
SANITIZE_BYTES ?= 65536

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

# $(call sanitized,folder,further options)
sanitized = CC=clang CXX=clang++ $(BIN)/cmake -S . -B $(1) -G Ninja --log-level=NOTICE \
  -DCMAKE_BUILD_TYPE=None -DTREADLE_CUDA=OFF -DTREADLE_TESTS=ON -DTREADLE_SANITIZE=ON \
  $(2) $(CMAKE_ARGS) && $(BIN)/cmake --build $(1) --parallel $(JOBS)

# Its name depends on how clang was built.
ASAN_RUNTIME = $(firstword $(wildcard $(foreach name,asan asan-$(shell uname -m), \
  $(shell clang -print-file-name=libclang_rt.$(name).so))))

# Python never frees much of its memory. Aborting makes pytest show the test that was running.
SANITIZED_PYTHON = LD_PRELOAD=$(ASAN_RUNTIME) OPENBLAS_NUM_THREADS=1 \
  ASAN_OPTIONS=detect_leaks=0:abort_on_error=1:allocator_may_return_null=1:quarantine_size_mb=32 \
  PYTHONPATH=$(CURDIR)/build/sanitize/packages:$(CURDIR)/tests/sanitize $(BIN)/python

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
sanitize: export TREADLE_TEST_MAX_BYTES := $(SANITIZE_BYTES)
sanitize: .venv/has-test
	$(call sanitized,build/sanitize,-DTREADLE_PYTHON=ON -DPython_EXECUTABLE=$(BIN)/python \
	  -DTREADLE_FAST_KERNELS=$(if $(SANITIZE_BYTES),OFF,ON))
	$(BIN)/ctest --test-dir build/sanitize --output-on-failure --no-tests=error --parallel $(JOBS)
	$(SANITIZED_PYTHON) -m pytest --capture=sys -m 'not gpu and not huge' tests/sanitize \
	  $(SANITIZE_TESTS)

fuzz: .venv/has-build
	$(call sanitized,build/fuzz,-DTREADLE_FUZZ=ON) --target treadle_fuzzer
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
