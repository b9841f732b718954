# Each target sets up what it needs in a virtual environment.
# The newest JAX needs Python 3.12 or later.
PYTHON ?= $(shell for each in python3.13 python3.14 python3.12 python3; do \
	$$each -c "import ensurepip" 2>/dev/null && echo $$each && break; done)
VENV ?= .venv
BIN = $(abspath $(VENV))/bin
INSTALL ?= $(BIN)/python -m pip install --quiet
export PATH := $(BIN):$(PATH)

.PHONY: demo test exhaustive lint notebooks lab figures docs bench
.PRECIOUS: $(VENV)/.has-%

demo: $(VENV)/.has-demo
	$(BIN)/python examples/mauna_loa.py

test: $(VENV)/.has-test
	OPENBLAS_NUM_THREADS=1 $(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal $(TESTS)

exhaustive: $(VENV)/.has-test
	$(MAKE) test TESTS="-m 'exhaustive or not exhaustive'"

lint: $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

notebooks: $(VENV)/.has-notebooks
	OPENBLAS_NUM_THREADS=1 $(BIN)/python notebooks/run.py $(NOTEBOOKS)

lab: $(VENV)/.has-notebooks
	$(BIN)/jupyter lab notebooks

figures: $(VENV)/.has-test
	$(BIN)/python examples/figures.py

docs: $(VENV)/.has-docs
	$(BIN)/mkdocs build --strict

bench: $(VENV)/.has-bench .venv-torch/.has-peers
	$(BIN)/python -m benchmarks $(SUITES)

.venv-torch/.has-peers:
	$(PYTHON) -m venv .venv-torch
	.venv-torch/bin/pip install --quiet torch==2.13.0 gpytorch
	touch $@

$(VENV)/pyvenv.cfg:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-%: pyproject.toml | $(VENV)/pyvenv.cfg
	$(INSTALL) --editable ".[$*]"
	touch $@
