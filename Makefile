PYTHON ?= python3
VENV ?= .venv
BENCHMARKS_VENV ?= .venv-benchmarks
LOWEST_VENV ?= .venv-lowest
BIN := $(VENV)/bin
SHAPE := build/installed

.PHONY: install demo sites test test-lowest soak gpu lint format benchmarks-install

install: $(VENV)/installed

demo: install
	$(BIN)/lightning-lora fit --config demo
	run=$$(ls -dt lightning_logs/version_* | head -n 1) && $(BIN)/lightning-lora repair $$run --output $$run/repaired.jsonl

sites: install
	PATH="$(abspath $(BIN)):$$PATH" examples/three_sites.sh

test: install
	$(BIN)/pytest --numprocesses 2 --dist worksteal

# An older torch is a download of several gigabytes, so CI does not run this.
test-lowest: $(LOWEST_VENV)/installed
	$(LOWEST_VENV)/bin/pytest --numprocesses 2 --dist worksteal

# Kills at many moments, long runs, two hosts, and clean installs.
soak: install
	$(BIN)/pytest --numprocesses 2 -m soak

# This installs nothing and needs no network. It uses .venv if there is one, and else the active environment.
gpu: GPU_PYTHON = $(or $(wildcard $(BIN)/python),$(PYTHON))
gpu: export HF_HUB_OFFLINE = 1
gpu:
	$(GPU_PYTHON) -c "import sys, torch; torch.cuda.is_available() or sys.exit('There is no CUDA device.')"
	$(GPU_PYTHON) -m pytest; tests=$$?; $(GPU_PYTHON) benchmarks/gpu_check.py && exit $$tests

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

$(LOWEST_VENV)/installed: pyproject.toml constraints-lowest.txt
	$(PYTHON) -m venv $(LOWEST_VENV)
	$(LOWEST_VENV)/bin/pip install --quiet --constraint constraints-lowest.txt --editable ".[dev]"
	touch $@

# The libraries that benchmarks compare with stay out of the project's own environment.
benchmarks-install: $(BENCHMARKS_VENV)/installed

$(BENCHMARKS_VENV)/installed: pyproject.toml constraints.txt benchmarks/requirements.txt benchmarks/requirements-peers.txt
	$(PYTHON) -m venv $(BENCHMARKS_VENV)
	$(BENCHMARKS_VENV)/bin/pip install --quiet --constraint constraints.txt --editable . --requirement benchmarks/requirements.txt
	$(BENCHMARKS_VENV)/bin/pip install --quiet --no-deps --requirement benchmarks/requirements-peers.txt
	touch $@
