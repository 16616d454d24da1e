# Not yet 3.15, for which kornia has no build.
PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
INSTALLED := .venv/.installed
# Two processes of one thread each get through the tests sooner than one of two threads.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist worksteal

.PHONY: run test test-full test-gpu lint install

run: $(INSTALLED)
	$(BIN)/bench run --matrix

test: $(INSTALLED)
	$(PYTEST) -m "not full"

test-full: $(INSTALLED)
	$(PYTEST) -m full

test-gpu: $(INSTALLED)
	$(BIN)/pytest -m gpu

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt .python-version
	$(PYTHON) -m venv --clear .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@
