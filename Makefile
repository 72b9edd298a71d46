# Every target but gpu-check sets up what it needs in .venv.
PYTHON ?= python3
BIN := .venv/bin
OUT ?= gpu-check

# Editable, with a build folder that stays: only changed kernels compile again.
INSTALL := $(BIN)/pip install --quiet --no-compile --no-build-isolation --config-settings build-dir=build/editable
WITH_HOST_CUDA := --config-settings cmake.define.DCASEFAST_HOST_CUDA=ON

# ASan has to be loaded before Python, and needs the C++ library to find its exception hooks.
SANITIZED := LD_PRELOAD="$(shell $(CXX) -print-file-name=libasan.so) $(shell $(CXX) -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1

.PHONY: demo checkers test lint docs bench portability gpu-check

# Without build isolation, sed_eval's source needs a setuptools here that can make wheels.
$(BIN)/cmake: Makefile
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet cmake ninja pybind11 scikit-build-core "setuptools>=70.1,<81"
	touch $@

demo: $(BIN)/cmake
	$(INSTALL) --editable .
	$(BIN)/dcasefast demo

checkers: $(BIN)/cmake
	$(INSTALL) $(WITH_HOST_CUDA) --editable ".[test,lint,docs]"

# The test processes share the cores, so a thread that spins while it waits holds up another's work.
test: export OMP_WAIT_POLICY = passive
# pip compiles nothing above, so without cached bytecode each process would compile torch anew.
test: export PYTHONDONTWRITEBYTECODE =
# On the mock card, the fp16 cases take the bf16 ones' paths and the gradient scaler's too.
test: checkers
	$(BIN)/pytest --quiet --numprocesses auto --maxprocesses 4 --dist worksteal
	@if ls build/editable/tests/host_cuda/_cuda_host* >/dev/null 2>&1; then \
		$(SANITIZED) $(BIN)/pytest --quiet --numprocesses 2 --dist worksteal --capture sys --host-cuda && \
		$(SANITIZED) $(BIN)/pytest --quiet --numprocesses 2 --dist worksteal --capture sys --mock-card -k "not bf16"; \
	else echo "No nvcc: the CUDA kernels were not tested."; fi

lint: checkers
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	git ls-files '*.h' '*.cpp' '*.cu' '*.cuh' | xargs $(BIN)/clang-format --dry-run --Werror
	$(BIN)/mypy

# The reference pages are generated from the package, so it has to be installed.
docs: checkers
	$(BIN)/mkdocs build --strict

bench: $(BIN)/cmake
	$(INSTALL) --editable ".[bench]"
	$(BIN)/pytest benchmarks --save-results

# Each step builds the package itself, so only its dependencies are installed.
portability: $(BIN)/cmake
	$(BIN)/python -c "import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['dependencies'])" | \
		xargs $(BIN)/pip install --quiet --no-compile
	PATH="$(CURDIR)/$(BIN):$$PATH" PYTHON=$(BIN)/python bash tools/portability.sh $(STEPS)

gpu-check:
	PYTHON=$(PYTHON) bash benchmarks/gpu_check.sh $(OUT) $(STEPS)
