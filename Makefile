PYTHON ?= python3
BIN := .venv/bin
EXAMPLE := examples/mlp/model.mlir --plan examples/mlp/tp.toml

.PHONY: demo test test-slow test-openmpi test-torch lint bench docs

demo: .venv/installed
	$(BIN)/xdsl-shard check $(EXAMPLE) --backend mpi
	$(BIN)/xdsl-shard explain $(EXAMPLE)

test: .venv/installed
	$(BIN)/lit -sv tests/filecheck
	$(BIN)/pytest -q -n 2 --dist loadfile

test-slow: .venv/installed
	$(BIN)/pytest -q -m slow

# Needs Debian's openmpi-bin. The two-host test starts MPICH's launcher itself.
test-openmpi: .venv/installed
	MPI4PY_LIBMPI=libmpi.so.40 $(BIN)/pytest -q -n 2 --dist loadfile $(OPTIONS) \
		tests/pytest/runtime tests/pytest/transforms/test_shard_to_mpi.py tests/pytest/cli/test_on_ranks.py \
		--ignore tests/pytest/runtime/test_two_hosts.py

test-torch: .venv-torch/installed
	.venv-torch/bin/pytest -q -n 2 --dist loadfile tests/pytest/frontends/pytorch \
		'tests/pytest/docs/test_manual.py::test_page_examples_run[docs/guide/tutorial.md]'

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/basedpyright
	$(BIN)/lint-imports

# BENCH picks parts, as in: make bench BENCH="standard --only 'mlp*'"
bench: .venv-bench/installed
	.venv-bench/bin/python benchmarks/run.py $(BENCH)

docs: .venv/installed
	$(BIN)/python docs/generate_reference.py

# PyTorch and the peers are large, so their tests and the benchmark have their own environments.
.venv/installed: EXTRAS := dev,mpich
.venv-bench/installed: EXTRAS := bench,mpich
.venv-torch/installed: EXTRAS := dev,mpich,torch
.venv/installed .venv-bench/installed .venv-torch/installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --editable '.[$(EXTRAS)]'
	touch $@
