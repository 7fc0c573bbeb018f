PYTHON ?= python3
VENV ?= .venv
BENCHMARKS_VENV ?= .venv-benchmarks
BIN := $(VENV)/bin
SHAPE := build/installed

.PHONY: install demo test soak gpu lint format benchmarks-install

install: $(VENV)/installed

demo: install
	$(BIN)/lightning-lora fit --config demo
	run=$$(ls -dt lightning_logs/version_* | head -n 1) && $(BIN)/lightning-lora repair $$run --output $$run/repaired.jsonl

test: install
	$(BIN)/pytest --numprocesses 2 --dist worksteal

# Kills at many moments, long runs, two hosts, and clean installs.
soak: install
	$(BIN)/pytest --numprocesses 2 -m soak

gpu: install
	$(BIN)/python -c "import sys, torch; torch.cuda.is_available() or sys.exit('There is no CUDA device.')"
	$(BIN)/pytest
	$(BIN)/python benchmarks/cat_speed.py attention --width 1024
	$(BIN)/python benchmarks/cat_speed.py generation --layers 12 --width 1024

# mypy does not follow pyproject.toml's package-dir, so it gets the installed shape as a folder of links.
lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf $(SHAPE) && mkdir -p $(SHAPE)/lightning_lora
	ln -s "$(CURDIR)"/lightning_lora/* $(patsubst %,"$(CURDIR)"/%,callbacks configs datamodules) $(SHAPE)/lightning_lora
	cd $(SHAPE) && "$(abspath $(BIN))/mypy" --config-file "$(CURDIR)/pyproject.toml" --cache-dir "$(CURDIR)/.mypy_cache" -p lightning_lora

format: install
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/python docs/make_api.py

$(VENV)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

# The libraries that benchmarks compare with stay out of the project's own environment.
benchmarks-install: $(BENCHMARKS_VENV)/installed

$(BENCHMARKS_VENV)/installed: pyproject.toml constraints.txt benchmarks/requirements.txt benchmarks/requirements-peers.txt
	$(PYTHON) -m venv $(BENCHMARKS_VENV)
	$(BENCHMARKS_VENV)/bin/pip install --quiet --constraint constraints.txt --editable . --requirement benchmarks/requirements.txt
	$(BENCHMARKS_VENV)/bin/pip install --quiet --no-deps --requirement benchmarks/requirements-peers.txt
	touch $@
