PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test wheel install

# Sample pictures, or with DATA=PATH (and, if you know it, CLASSES=N) your own.
demo: install
	$(BIN)/python examples/demo.py $(if $(DATA),--data "$(DATA)") $(if $(CLASSES),--classes "$(CLASSES)")

test: $(VENV)/dev.installed node_modules
	npm run --silent check
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest

# Build the wheel, and use it from outside the checkout.
wheel: $(VENV)/dev.installed
	$(BIN)/python tests/check_wheel.py

install: $(VENV)/train.installed

$(VENV)/%.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --editable ".[$*]"
	touch $@

node_modules: package.json
	npm install --no-package-lock --no-audit --no-fund
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)
