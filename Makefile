PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := .venv/bin
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal

.PHONY: demo test test-torch test-wheel lint

demo: .venv/installed
	@$(BIN)/kernellang demo

test: .venv/installed
	$(PYTEST) -m "not (torch or slow)"

test-torch: .venv/installed
	$(BIN)/pip install --quiet "$(TORCH)" "transformers>=5"
	$(PYTEST) -m "torch or slow"

test-wheel: .venv/installed
	tests/packaging/installed_wheel.sh

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@
