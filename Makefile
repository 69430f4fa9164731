# Each target does its own set-up, in .venv, from the versions pinned in constraints.txt.
PYTHON ?= python3
BIN := .venv/bin
TESTS := not slow
# Modules are compiled when they are first imported, which is much quicker than compiling them all.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all lint pytest format bench-setup bench-autogluon-setup

demo: .venv/installed
	$(BIN)/esmm demo

test: lint pytest

# This adds the tests that are marked as slow.
test-all: TESTS :=
test-all: test

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

pytest: .venv/installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -m "$(TESTS)" \
		--numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder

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
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable .
	touch $@

.venv/installed-%: .venv/installed
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[$*]'
	touch $@
