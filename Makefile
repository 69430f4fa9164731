# Each target does its own set-up, in .venv, from the versions pinned in constraints.txt.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint pytest format bench-setup bench-autogluon-setup

demo: .venv/installed
	$(BIN)/esmm demo

test: lint pytest

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

# Many tests start a process, and each would compile the source if bytecode is not being written.
pytest: .venv/installed-dev
	$(BIN)/python -m compileall -q src
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile \
		--no-loadscope-reorder

format: .venv/installed-dev
	$(BIN)/ruff check --fix
	$(BIN)/ruff format

bench-setup: .venv/installed-bench

# AutoGluon needs an older pandas and PyArrow than constraints.txt has, so it is kept apart.
bench-autogluon-setup: .venv-autogluon/installed

.venv-autogluon/installed: benchmarks/autogluon-requirements.txt
	$(PYTHON) -m venv .venv-autogluon
	.venv-autogluon/bin/pip install --quiet --requirement $<
	touch $@

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	touch $@

.venv/installed-%: .venv/installed
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[$*]'
	touch $@
