PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check $(PIP_OPTIONS) --editable
HAVE_SERVER := $(BIN)/python -c "import conveyor_pg.embedded as e; e.find_binaries()" 2>/dev/null

.PHONY: demo test lint reference revision bench soak
.SECONDARY:

demo: $(VENV)/core.stamp
	$(BIN)/conveyor-pg demo

test: $(VENV)/test.stamp
	$(BIN)/pytest $(ARGS)

lint: $(VENV)/lint.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

reference: $(VENV)/test.stamp
	$(BIN)/python -m scripts.reference

revision: $(VENV)/test.stamp
	$(BIN)/python -m scripts.revision

bench: $(VENV)/bench.stamp
	$(BIN)/python -m benchmarks $(ARGS)

soak: $(VENV)/test.stamp
	$(BIN)/python -m tests.soak $(ARGS)

$(VENV)/core.stamp: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) .
	$(HAVE_SERVER) || $(INSTALL) ".[local]"
	touch $@

$(VENV)/%.stamp: $(VENV)/core.stamp
	$(INSTALL) ".[$*]"
	touch $@
