PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt

.PHONY: demo test

demo: .venv/demo
	$(BIN)/python examples/demo.py

test: .venv/unpinned
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 4

# One stamp per extra, so that each is installed once.
.venv/demo .venv/dev: .venv/%: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(INSTALL) --editable ".[$*]"
	touch $@

# uni2ts and granite-tsfm pin an old torch, and Toto asks for Python 3.12. The tests run them without those demands.
.venv/unpinned: .venv/dev
	$(INSTALL) --no-deps --ignore-requires-python uni2ts granite-tsfm toto-2 dd-unit-scaling
	touch $@
