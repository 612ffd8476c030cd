# make.py does the work, so that Windows needs no make.
PYTHON ?= python$(shell cat .python-version)
# Options for pytest, such as TEST_OPTIONS="--real-data DIR".
TEST_OPTIONS ?=

.PHONY: demo test lint bundle

demo lint bundle:
	@$(PYTHON) make.py $@

test:
	@$(PYTHON) make.py test $(TEST_OPTIONS)

.venv/bin/pip:
	@$(PYTHON) make.py venv
