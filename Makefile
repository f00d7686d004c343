PYTHON ?= python3
VENV ?= .venv
# Use dali-cuda12 in place of dali where the driver supports only CUDA 12.
EXTRAS ?= tfds,dali
BIN := $(VENV)/bin

.PHONY: sweep test test-gpu lint

# make sweep DATA=imagenet/ ARGS="--backend tfds"
sweep: $(VENV)/.installed
	$(BIN)/loadbench sweep $(if $(DATA),"$$DATA") $(ARGS)

test: $(VENV)/.installed-dev
	$(BIN)/pytest -q $(ARGS)

test-gpu: $(VENV)/.installed-dev
	$(BIN)/python -c "import sys, torch; torch.cuda.is_available() or sys.exit('torch finds no GPU.')"
	$(BIN)/pytest -q -m gpu $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e ".[$(EXTRAS)]"
	touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e ".[$(EXTRAS),dev]"
	touch $@ $(VENV)/.installed
