PYTHON ?= python3
TORCH ?= torch==2.13.0
VENV ?= .venv
BIN := $(VENV)/bin
NATIVE := CMakeLists.txt $(shell find csrc -type f)

.PHONY: install run test lint format

install: $(VENV)/.built

run: install
	$(BIN)/commcheck-bench

# Two workers, because the fault tests spend most of their time waiting for deadlines.
test: install
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal $(ARGS)

CXX_FILES = $(shell find csrc tests bench -name '*.cpp' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)

format: install
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
	$(BIN)/clang-format -i $(CXX_FILES)

$(VENV)/.tools: requirements-dev.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet '$(TORCH)' -r requirements-dev.txt
	touch $@

$(VENV)/.built: $(VENV)/.tools pyproject.toml python/commcheck-guard.pth $(NATIVE)
	$(BIN)/python -m pip install --quiet --no-build-isolation --no-deps --editable .
	touch $@

-include make/*.mk
