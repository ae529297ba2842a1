PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Most tests wait more than they compute, so this is more than a small machine has cores.
WORKERS ?= 8
PARALLEL := --numprocesses $(WORKERS) --dist loadgroup

# Container images set this, and each of the many programs that the tests start compiles anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: test test-timing test-all test-matrix demo serve simulate torture bench bench-large lint

# REDIS_SERVER names another program than redis-server. ARGS picks tests, or adds options.
test: $(VENV)/.dev
	$(BIN)/pytest $(PARALLEL) $(or $(ARGS),-m "not slow and not timing")

test-timing: $(VENV)/.dev
	$(BIN)/pytest -m timing

test-all:
	$(MAKE) test ARGS="-m 'not timing'"
	$(MAKE) test-timing

# For a release: all tests on the oldest versions too.
test-matrix:
	.ci/run --matrix

demo: $(VENV)/.demo
	$(BIN)/python example_project/demo.py

serve: $(VENV)/.demo
	$(BIN)/python example_project/serve.py

simulate: $(VENV)/.dev
	$(BIN)/python -m tests.simulation $(ARGS)

torture: $(VENV)/.dev
	$(BIN)/python -m tests.torture $(ARGS)

bench: $(VENV)/.dev $(VENV)/.bench $(VENV)/hiredis
	$(BIN)/python -m benchmarks --chart docs/images/benchmark.svg $(ARGS)
	PYTHONPATH=$(VENV)/hiredis $(BIN)/python -m benchmarks $(ARGS)

bench-large: $(VENV)/.dev $(VENV)/.bench
	$(BIN)/python -m benchmarks --only backlog evicting waiting holding scaling
	$(BIN)/python -m benchmarks.listing
	$(BIN)/python -m benchmarks.database
	$(BIN)/python -m benchmarks.backends
	$(BIN)/python -m benchmarks.history
	$(BIN)/python -m benchmarks.sweeping
	$(BIN)/python -m benchmarks.roll_call
	$(BIN)/python -m benchmarks.scale

# In a folder of its own, because redis-py uses it whenever it can import it.
$(VENV)/hiredis: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --target $@ hiredis

lint: $(VENV)/.dev $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# One marker for each extra of setup.cfg. PINS narrows the versions.
$(VENV)/.%: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable ".[$*]" $(PINS)
	touch $@
