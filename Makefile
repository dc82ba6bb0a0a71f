PYTHON ?= python3
BIN := .venv/bin
# Without a GPU, torch's build does not matter, so development keeps to one known release.
TORCH ?= torch==2.13.0

.PHONY: example test test-slow test-dgl test-oldest test-newest test-bounds lint bench

example: .venv/.ready
	$(BIN)/python examples/node_classification.py

# A file's tests stay in one process, as they share fixtures that take seconds to build.
test: .venv/.ready
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile -m "not slow and not dgl"

test-slow: .venv/.ready
	$(BIN)/python -m pytest -m "slow and not dgl"

test-bounds: .venv/.ready
	NUMBA_BOUNDSCHECK=1 $(BIN)/python -m pytest -m "not slow and not dgl"

# DGL needs an older torch, so these run in an environment that micromamba builds.
test-dgl: .venv/.ready
	"$$($(BIN)/python -m bench.environments dgl)" -m pytest -m dgl tests/interop tests/inference tests/datasets/test_graphbolt.py

test-oldest test-newest: test-%: .venv-%/.ready
	.venv-$*/bin/python -m pytest -m "not slow and not dgl"

lint: .venv/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/.ready
	$(BIN)/python -m bench

.venv/.ready: pyproject.toml
	@echo "Installing torch and the other packages into .venv. This takes a few minutes, once."
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet "$(TORCH)" --editable ".[dev]"
	touch $@

.venv-%/.ready: .ci/%.yml
	rm -rf $(@D)
	micromamba create --quiet --yes --prefix "$(CURDIR)/$(@D)" --file $<
	touch $@
