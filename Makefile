PYTHON ?= python3
BIN := .venv/bin
# Without cached bytecode, each process of the tests would compile torch's sources again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo reference lint pytest test test-fast

install: .venv/installed

.venv/installed: pyproject.toml setup.py
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	@# The tests read and write DICOM-SEG with highdicom, but do not need its pyjpegls: it has no wheel for Python 3.14.
	$(BIN)/python -m pip install --quiet --no-deps 'highdicom>=0.29.1'
	touch $@

demo: install
	$(BIN)/nnUNetv2_msr demo

# Writes docs/cli.md and docs/api.md from the help texts and docstrings.
reference: install
	$(BIN)/python docs/generate_reference.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

test: lint pytest

test-fast: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile tests/unit

# Three workers keep two cores busy, because many tests wait for other processes.
pytest: install
	$(BIN)/pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder
