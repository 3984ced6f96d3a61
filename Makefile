PYTHON ?= python3
VENV ?= .venv
# Many tests spend their time waiting, so there can be more processes than cores.
PROCESSES ?= 6
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check $(PIP_OPTIONS) --editable
# The tests start hundreds of Python processes, which should not each compile the package.
PYTEST := PYTHONDONTWRITEBYTECODE= $(BIN)/pytest --numprocesses $(PROCESSES) --dist loadgroup
HAVE_SERVER := $(BIN)/python -c "import conveyor_pg.embedded as e; e.find_binaries()" 2>/dev/null

.PHONY: demo test test-quick lint docs reference revision bench soak
.SECONDARY:

demo: $(VENV)/core.stamp
	$(BIN)/conveyor-pg demo

test: $(VENV)/test.stamp
	$(PYTEST) $(ARGS)

test-quick: $(VENV)/test.stamp
	$(PYTEST) -m "not slow" $(ARGS)

lint: $(VENV)/lint.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

# A broken link, or a page that the index lacks, is a warning, and so fails the build.
docs: $(VENV)/docs.stamp
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env --conf-dir docs/site --doctree-dir .cache/doctrees . .cache/site
	@echo "Open .cache/site/index.html"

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
