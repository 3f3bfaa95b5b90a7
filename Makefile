PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
VENV := .venv
BIN := $(VENV)/bin
CLIENTS := build/clients
ARM := build/arm
PROGRAMS := tests/clients/programs
KERNELS := $(shell find src/headway/backends/cpu/csrc -name '*.[ch]')

.PHONY: serve test test-clients test-programs test-plain-ray test-arm test-neoverse-n1 test-cortex-a53 \
	lint sanitize soak bench bench-tasks bench-encoders bench-fan-out \
	bench-stress bench-stages bench-accuracy bench-scaling bench-agents bench-schemas \
	bench-jobs bench-upstream bench-watching clean

serve: $(VENV)/installed
	$(BIN)/headway serve $(MODEL) $(ARGS)

# The tests start thousands of processes, which must not each compile the source again.
test: lint
	PYTHONDONTWRITEBYTECODE= $(BIN)/pytest --numprocesses=2 --dist=loadgroup $(ARGS)

test-plain-ray: $(VENV)/ray-serve
	PYTHONDONTWRITEBYTECODE= $(BIN)/python -m tests.ray_api $(ARGS)

test-clients: test-programs $(CLIENTS)/installed $(VENV)/installed
	$(CLIENTS)/bin/pytest --confcutdir=tests/clients --ignore=$(PROGRAMS) tests/clients $(ARGS)

# Status 5 means that ARGS selected no test here, and they may select some of the libraries'.
test-programs: build/npm/installed build/open-webui/installed $(VENV)/development $(VENV)/installed
	$(BIN)/python -m tests.clients.programs $(ARGS) || [ $$? = 5 ]

# A Cortex-A53 lacks the dot-product instructions, so a build that used them there would crash.
# Emulation is hundreds of times slower, so the largest cases are left out, and so is torch.
QEMU := PYTHONDONTWRITEBYTECODE= OPENBLAS_NUM_THREADS=1 qemu-aarch64 -L $(ARM)/system
ARM_PYTHON := $(ARM)/system/usr/bin/python3
ARM_HEADERS := $(ARM)/system/usr/include
ARM_FILES := attention blocks experts quantised recurrent sampler
ARM_ATTENTION := (very and sparse) or not_finite
ARM_CASES := not (transformers or many or several_positions) and ($(ARM_ATTENTION) or not test_attention)
ARM_TESTS = $(ARM_PYTHON) -m pytest -p no:cacheprovider $(ARM_FILES:%=tests/backends/cpu/test_%.py)
test-arm: $(ARM)/built
	$(MAKE) --jobs=2 --output-sync --no-print-directory test-neoverse-n1 test-cortex-a53

test-neoverse-n1:
	PYTHONPATH=$(ARM)/lib $(QEMU) -cpu neoverse-n1 $(ARM_TESTS) \
		-k "DotProd and $(ARM_CASES)"

test-cortex-a53:
	PYTHONPATH=$(ARM)/lib $(QEMU) -cpu cortex-a53 $(ARM_TESTS) \
		-k "(DotProd or portable) and $(ARM_CASES)"

lint: $(VENV)/development $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(KERNELS)
	$(BIN)/mypy
	$(BIN)/lint-imports

# Python itself is not instrumented, so the runtime is preloaded and Python's leaks are not reported.
# New memory is filled with NaN, so that a kernel that reads scratch before writing it fails a test.
ASAN_OPTIONS := detect_leaks=0:malloc_fill_byte=255:max_malloc_fill_size=16777216
SANITIZERS := -fsanitize=address,undefined -fno-sanitize-recover=all
sanitize: $(VENV)/development $(VENV)/installed
	CFLAGS="$(SANITIZERS)" LDFLAGS="$(SANITIZERS)" $(BIN)/python setup.py -q \
		build --force --build-base build/sanitize --build-lib build/sanitize/lib
	PYTHONPATH=build/sanitize/lib PYTHONMALLOC=malloc ASAN_OPTIONS=$(ASAN_OPTIONS) \
		LD_PRELOAD="$$($(CC) -print-file-name=libasan.so) $$($(CC) -print-file-name=libstdc++.so)" \
		$(BIN)/pytest --capture=sys -m "not real_model" tests/backends/cpu tests/engine/test_invariance.py

soak: $(VENV)/development $(VENV)/installed
	$(BIN)/python -m benchmarks.soak $(ARGS)

bench: $(VENV)/development $(VENV)/installed
	$(BIN)/python -m benchmarks.compare $(ARGS)

bench-tasks: $(VENV)/development $(VENV)/installed
	$(BIN)/python -m benchmarks.tasks $(ARGS)

bench-stress: $(VENV)/development $(VENV)/installed
	$(BIN)/python -m benchmarks.stress $(ARGS)

bench-encoders: $(VENV)/development $(VENV)/installed
	$(BIN)/python -m benchmarks.encoders $(ARGS)

bench-fan-out: $(VENV)/ray-serve
	$(BIN)/python -m benchmarks.fan_out $(ARGS)

bench-stages: $(VENV)/development $(VENV)/installed
	$(BIN)/python -m benchmarks.stages $(ARGS)

bench-accuracy: $(VENV)/development $(VENV)/installed
	$(BIN)/python -m benchmarks.accuracy $(ARGS)

bench-scaling: $(VENV)/development $(VENV)/installed
	$(BIN)/python -m benchmarks.scaling $(ARGS)

bench-agents: $(VENV)/development $(VENV)/installed
	$(BIN)/python -m benchmarks.agents $(ARGS)

bench-schemas: $(VENV)/development $(VENV)/installed
	$(BIN)/python -m benchmarks.schemas $(ARGS)

bench-jobs: $(VENV)/development $(VENV)/installed
	$(BIN)/python -m benchmarks.jobs $(ARGS)

bench-upstream: $(VENV)/development $(VENV)/installed
	$(BIN)/python -m benchmarks.upstream $(ARGS)

bench-watching: $(VENV)/development $(VENV)/installed
	$(BIN)/python -m benchmarks.watching $(ARGS)

clean:
	rm -rf $(VENV) build src/*.egg-info src/headway/backends/cpu/*.so

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml setup.py $(KERNELS) | $(BIN)/python
	$(BIN)/pip install --quiet --constraint requirements-dev.txt --editable .
	touch $@

$(VENV)/development: requirements-dev.txt | $(BIN)/python
	$(BIN)/pip install --quiet --requirement requirements-dev.txt
	touch $@

$(VENV)/ray-serve: $(VENV)/development $(VENV)/installed
	$(BIN)/pip install --quiet --constraint requirements-dev.txt "ray[serve]"
	touch $@

$(ARM)/system/installed: tests/install_arm.sh requirements-dev.txt | $(BIN)/python
	tests/install_arm.sh $(@D) $(BIN)/pip
	touch $@

# The emulated Python starts the cross compiler, which runs at full speed.
$(ARM)/built: setup.py $(KERNELS) $(shell find src/headway -name '*.py') $(ARM)/system/installed
	CC=aarch64-linux-gnu-gcc CFLAGS="-I$$(echo $(ARM_HEADERS)/python3*) -idirafter $(ARM_HEADERS)" \
		$(QEMU) $(ARM_PYTHON) setup.py -q build --build-base $(ARM) --build-lib $(ARM)/lib
	touch $@

# The clients pin packages that Headway needs too, so they get an environment of their own.
$(CLIENTS)/installed: tests/clients/requirements.txt
	$(PYTHON) -m venv --clear $(CLIENTS)
	$(CLIENTS)/bin/pip install --quiet --requirement $<
	touch $@

build/open-webui/installed: $(PROGRAMS)/requirements.txt
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/pip install --quiet --requirement $<
	touch $@

build/npm/installed: $(PROGRAMS)/package.json
	mkdir -p $(@D)
	cp $< $(@D)
	npm install --prefix $(@D) --no-package-lock --no-audit --no-fund
	touch $@
