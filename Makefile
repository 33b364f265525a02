PYTHON ?= python3
# The version that CI tests. Any from 2.11 will do: make demo TORCH=torch
TORCH ?= torch==2.13.0
BIN = .venv/bin
KERNEL = src/samebits/fingerprints/kernel.c src/samebits/fingerprints/kernel_loops.h src/samebits/pins/accumulation/ordered.c
# More workers than two cores have, since a check waits between its runs.
PYTEST = $(BIN)/pytest -n 3 --dist worksteal
# Without bytecode, each import of torch takes several times as long.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all fuzz lint bench docs quick-install

demo: .venv/installed
	$(BIN)/samebits demo

test: .venv/installed-dev
	$(PYTEST) -m 'not slow'

test-all: .venv/installed-dev
	$(PYTEST)

# Seconds of processor time for each parser.
SAMEBITS_FUZZ_SECONDS ?= 60
fuzz: .venv/installed-dev
	SAMEBITS_FUZZ_SECONDS=$(SAMEBITS_FUZZ_SECONDS) $(BIN)/pytest --capture=no --timeout=0 tests/fuzz

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/installed
	$(BIN)/python benchmarks/fingerprint.py
	$(BIN)/python benchmarks/overhead.py
	$(BIN)/python benchmarks/accumulation.py
	$(BIN)/python benchmarks/startup.py
	$(BIN)/python benchmarks/records.py
	$(BIN)/python benchmarks/checkpoint_diff.py
	$(BIN)/python benchmarks/checkpointer.py
	$(BIN)/python benchmarks/parallel.py
	$(BIN)/python benchmarks/watching.py
	$(BIN)/python benchmarks/watch_campaign.py
	$(BIN)/python benchmarks/diagnosing.py
	$(BIN)/python benchmarks/kernels.py

docs: .venv/installed
	$(BIN)/python docs/write_pins.py
	$(BIN)/python docs/write_commands.py

# For CI. It leaves bytecode to the first import, and all but torch to uv, which does not read pip's settings.
quick-install:
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile '$(TORCH)' uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python '$(TORCH)' --editable '.[bench,dev]'
	touch .venv/installed .venv/installed-dev

.venv/installed: pyproject.toml hatch_build.py src/samebits.pth $(KERNEL)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet '$(TORCH)' --editable '.[bench]'
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
