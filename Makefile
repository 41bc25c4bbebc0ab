PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# pip, or uv, which is faster but does not read pip's settings.
INSTALLER ?= pip
INSTALL_pip := $(BIN)/pip install --quiet --disable-pip-version-check
INSTALL_uv := $(BIN)/uv pip install --quiet --python $(BIN)/python

.PHONY: demo test pytest lint bench docs clean

demo: $(VENV)/.core
	$(BIN)/roundel demo

# Set ROUNDEL_CORPUS to the corpus folder to run its tests as well.
test: lint pytest

# Each worker has a core, so BLAS threads would only spin.
pytest: $(VENV)/.dev
	OPENBLAS_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --dist worksteal -q

lint: $(VENV)/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# Set PEER_PYTHON as well for those that need PyTorch or llama.cpp.
bench: $(VENV)/.dev
	$(BIN)/python benchmarks/run.py "$(ROUNDEL_CORPUS)" $(if $(PEER_PYTHON),--peer-python "$(PEER_PYTHON)")

docs: $(VENV)/.dev
	$(BIN)/python scripts/operator_table.py > docs/operators.md
	$(BIN)/python scripts/onnx_page.py --write
	$(BIN)/python scripts/onnx_schemas.py
	$(BIN)/python -m scripts.onnx_node_tests
	$(BIN)/python scripts/pass_table.py > docs/passes.md

clean:
	rm -rf $(VENV) .hypothesis .import_linter_cache .mypy_cache .pytest_cache .ruff_cache

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(BIN)/uv: | $(BIN)/pip
	$(INSTALL_pip) uv

# Always by pip, whose settings can name PyTorch's small CPU build, as CONTRIBUTING.md shows.
$(VENV)/.torch: | $(BIN)/pip
	$(INSTALL_pip) --no-deps --no-compile "torch==2.13.0; python_version < '3.15'"
	touch $@

$(VENV)/.dev: $(VENV)/.torch
$(VENV)/.core: EXTRAS :=
$(VENV)/.dev: EXTRAS := [dev]
$(VENV)/.core $(VENV)/.dev: pyproject.toml | $(BIN)/$(INSTALLER)
	$(INSTALL_$(INSTALLER)) --editable '.$(EXTRAS)'
	$(BIN)/python -m compileall -q src
	touch $@
