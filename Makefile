PYTHON ?= python3
# The version that CI tests. Any from 2.11 will do: make demo TORCH=torch
TORCH ?= torch==2.13.0
BIN = .venv/bin
KERNEL = src/samebits/fingerprints/kernel.c src/samebits/fingerprints/kernel_loops.h

.PHONY: demo test test-all lint bench docs

demo: .venv/installed
	$(BIN)/samebits demo

test: .venv/installed-dev
	$(BIN)/pytest -n 2 -m 'not slow'

test-all: .venv/installed-dev
	$(BIN)/pytest -n 2

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/installed
	$(BIN)/python benchmarks/fingerprint.py
	$(BIN)/python benchmarks/overhead.py
	$(BIN)/python benchmarks/startup.py

docs: .venv/installed
	$(BIN)/python docs/write_pins.py

.venv/installed: pyproject.toml hatch_build.py src/samebits.pth $(KERNEL)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet '$(TORCH)' --editable '.[bench]'
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
