# Needs Python 3.11 or later. Everything else goes into .venv, with uv.
PYTHON ?= python3
UV := $(or $(shell command -v uv),.bootstrap/bin/uv)
BIN := .venv/bin
# It makes every start faster, but takes minutes itself.
BYTECODE ?= --compile-bytecode

.PHONY: install demo test test-bounds lint bench soak

install: .venv/installed

demo: install
	$(BIN)/vllm-structured demo

test: install
	$(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder $(ARGS)

# The kernels check no index unless they are compiled for it, which makes them slower.
test-bounds: install
	NUMBA_BOUNDSCHECK=1 $(BIN)/pytest tests/table tests/program tests/decoding tests/drafts

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: install
	$(BIN)/python -m benchmarks.masks $(ARGS)

soak: install
	$(BIN)/python -m benchmarks.soak $(ARGS)

.venv/installed: pyproject.toml | $(UV)
	test -d .venv || $(UV) venv --python $(PYTHON) .venv
	$(UV) pip install --python .venv $(BYTECODE) --editable '.[test,lint,bench]'
	touch $@

.bootstrap/bin/uv:
	$(PYTHON) -m venv .bootstrap
	.bootstrap/bin/pip install --quiet uv
