PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
INSTALL ?= $(BIN)/pip install
# Options for pytest, such as TEST_OPTIONS="--real-data DIR".
TEST_OPTIONS ?=

.PHONY: demo test lint bundle

demo: .venv/demo-ready
	$(BIN)/accelerate launch --num_processes 1 --num_machines 1 --mixed_precision no \
		--dynamo_backend no training/sft.py --output_dir runs/demo --overwrite
	$(BIN)/python docs/demo.py runs/demo

test: lint
	$(BIN)/pytest -n 2 --dist worksteal -c pyproject.toml tests $(TEST_OPTIONS)

lint: .venv/test-ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Every checkpoint carries the code in modeling/, and the bundled one is no exception.
bundle:
	cp modeling/[!_]*.py atom_hf/atom-mini/

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/demo-ready: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --quiet --constraint constraints.txt --editable .
	touch $@

.venv/test-ready: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@ .venv/demo-ready
