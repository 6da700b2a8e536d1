# Needs Python 3.11 or later. Everything else goes into .venv, with uv.
PYTHON ?= python3
UV := $(or $(shell command -v uv),.bootstrap/bin/uv)
BIN := .venv/bin
# It makes every start faster, but takes minutes itself.
BYTECODE ?= --compile-bytecode
# The tested versions of vLLM are listed in one place, oldest first.
TESTED := $(shell sed -n 's/^TESTED = //p' vllm_structured_plugin/integration/compat/versions.py | tr -d '(",)')
OLDEST := .venv-oldest
PYTEST := $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder
CORE := $(addprefix tests/,api compiler runtime drafts serving libraries program common)

.PHONY: install demo quick test test-deep test-bounds test-oldest lint bench soak

install: .venv/installed

demo: install
	$(BIN)/vllm-structured demo

# The core's tests, without vLLM and with fewer examples for each property.
quick: install
	EXAMPLES=18 $(PYTEST) --without-vllm -m 'not slow and not processes' $(CORE) $(ARGS)

test: install
	$(PYTEST) -m 'not slow' $(ARGS)

# The slow tests, and the property tests with a fresh seed. SEED=N repeats a run.
test-deep: SEED := $(shell date +%s)
test-deep: install
	SEED=$(SEED) EXAMPLES=1000 $(PYTEST) --hypothesis-seed=$(SEED) $(CORE) $(ARGS)
	$(PYTEST) -m slow tests/engine $(ARGS)

# The kernels check no index unless they are compiled for it, which makes them slower.
test-bounds: install
	NUMBA_BOUNDSCHECK=1 $(BIN)/pytest tests/runtime tests/program tests/drafts

# The start-up checks and one real server, on the oldest tested vLLM.
test-oldest: ARGS ?= tests/integration/startup tests/engine/test_marks.py
test-oldest: $(OLDEST)/installed
	$(OLDEST)/bin/pytest -n 2 --dist loadfile --no-loadscope-reorder $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: install
	$(BIN)/python -m benchmarks.masks $(ARGS)

soak: install
	$(BIN)/python -m benchmarks.soak $(ARGS)

.venv/installed: VLLM := $(lastword $(TESTED))
$(OLDEST)/installed: VLLM := $(firstword $(TESTED))
.venv/installed $(OLDEST)/installed: pyproject.toml vllm_structured_plugin/integration/compat/versions.py | $(UV)
	test -d $(@D) || $(UV) venv --python $(PYTHON) $(@D)
	$(UV) pip install --python $(@D) $(BYTECODE) --editable '.[test,lint,bench]' vllm==$(VLLM)
	touch $@

.bootstrap/bin/uv:
	$(PYTHON) -m venv .bootstrap
	.bootstrap/bin/pip install --quiet uv
