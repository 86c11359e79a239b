PYTHON ?= python3
BIN := .venv/bin

.PHONY: lab test lint notebooks docs record bench dev

lab:  ## Open the workbook. ARGS go to JupyterLab.
	@$(PYTHON) scripts/bootstrap.py
	@$(BIN)/tcwork lab $(ARGS)

test: dev  ## The tests, then the notebooks against their stored outputs.
	$(BIN)/python -m compileall -q tcwork  # where Python writes no bytecode, each kernel and worker would compile it again
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadgroup
	TCWORK_MODE=replay TCWORK_COUNTERS=auto $(BIN)/pytest --nbval --nbval-current-env -n 2 --dist loadscope notebooks

lint: dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

notebooks: dev  ## Refresh the stored outputs and the README's picture; ONLY="01 05" picks some. Needs Chromium.
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/python scripts/refresh_notebooks.py $(ONLY)

docs: dev  ## Write the failure-mode guide and the API reference.
	TCWORK_MODE=replay TCWORK_COUNTERS=auto $(BIN)/python scripts/field_guide.py
	$(BIN)/python scripts/api_reference.py

record: dev  ## Bring the shipped recording of this GPU up to date.
	$(BIN)/tcwork record --out tcwork/recordings

bench: dev
	$(BIN)/tcwork bench

dev:
	@$(PYTHON) scripts/bootstrap.py dev
