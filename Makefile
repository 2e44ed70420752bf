PYTHON ?= python$(shell cat .python-version)
AUTOGLUON_PYTHON ?= python3.13
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --no-compile --constraint constraints.txt
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadgroup

.PHONY: autogluon demo test test-all

demo: .venv/demo
	$(BIN)/python examples/demo.py

test: .venv/unpinned
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(PYTEST) -m "not slow"

test-all: test
	$(PYTEST) -m slow

# AutoGluon needs chronos-forecasting 2.3 and Python 3.13, so it gets an environment of its own.
autogluon:
	test -x .venv-autogluon/bin/pip || $(AUTOGLUON_PYTHON) -m venv .venv-autogluon
	.venv-autogluon/bin/pip install --quiet "autogluon.timeseries>=1.6,<1.7" hypothesis pytest \
		--editable ".[chronos,statsforecast]"
	.venv-autogluon/bin/pip check
	.venv-autogluon/bin/pytest -q tests/test_autogluon.py

$(BIN)/pip: .python-version
	$(PYTHON) -m venv --clear .venv

# One stamp per extra, so that each is installed once.
.venv/demo .venv/dev: .venv/%: pyproject.toml constraints.txt $(BIN)/pip
	$(INSTALL) --editable ".[$*]"
	touch $@

# uni2ts and granite-tsfm pin an old torch, and granite-tsfm an old Python. The tests run them without those demands.
.venv/unpinned: .venv/dev
	$(INSTALL) --no-deps --ignore-requires-python uni2ts granite-tsfm
	touch $@
