VENV := .venv
BIN := $(VENV)/bin
# The first Python 3.12 or later on PATH or under pyenv. Override it with PYTHON=...
PYTHON ?= $(shell for p in python3.12 python3.13 python3 python3.14 python \
	$$(ls -d "$${PYENV_ROOT:-$$HOME/.pyenv}"/versions/3.*/bin/python 2>/dev/null); do \
	"$$p" -c 'import sys; sys.exit(sys.version_info < (3, 12))' 2>/dev/null && echo "$$p" && break; done)

PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile

.PHONY: install demo test test-slow test-cuda lint docs bench

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml Makefile
	@test -n "$(PYTHON)" || { echo "No Python 3.12 or later was found; pass PYTHON=/path/to/python."; exit 1; }
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[av,megatron,ray,s3,test,dev,bench]'
	@# Without their own dependencies, some of which build only beside CUDA. `make lint` checks the versions.
	$(BIN)/pip install --quiet --no-deps 'trl==1.20.0' 'megatron-bridge==0.8.0'
	touch $@

demo: install
	$(BIN)/mimo-sft --config configs/images2_language3.yaml

test: install
	$(PYTEST) -m 'not slow and not cuda'

test-slow: install
	@# In the order of the folders, so that the long Ray tests do not come last.
	$(PYTEST) -m slow --no-loadscope-reorder

# The CUDA tests and a benchmark. One GPU is enough. Without a network, run the script itself: see docs/benchmarks.md.
test-cuda: install
	$(BIN)/python benchmarks/gpu.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	@# Bridge lacks dependencies here, but no version may be one that it, or anything else, refuses.
	! $(BIN)/pip check | grep -v "which is not installed"

# Rewrites the tables that are made from the code, in docs/settings.md and docs/models.md.
docs: install
	PYTHONPATH=tests $(BIN)/python -m support.settings_page
	PYTHONPATH=tests $(BIN)/python -m support.sweep

# DATA= names a VQA-RAD folder or any other dataset. Without it, photographs are generated.
bench: install
	$(BIN)/python benchmarks/loaders.py $(if $(DATA),--data $(DATA))
