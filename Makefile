PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-slow lint install bench

demo: .venv/installed
	$(BIN)/mammo-ray demo

test: .venv/installed-dev
	$(BIN)/pytest

test-slow: .venv/installed-dev
	$(BIN)/pytest -m slow

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# make bench BENCH="--manifest manifest.csv --cells cell-lines", or BENCH=--quick
bench: .venv/installed-bench
	$(BIN)/python -m benchmarks $(BENCH)

install: .venv/installed

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	@touch $@

.venv/installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable ".[$*]"
	@touch $@ .venv/installed
