# Each target sets up the environment that it needs. Only Python 3.11+ and make are required.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt
# Tests start hundreds of processes, which must not each compile the package again.
PYTEST := $(BIN)/python -m compileall -q src && $(BIN)/pytest -n 4 --dist worksteal --ignore tests/live

.PHONY: docs demo demo-local support-desk test test-slow test-live lint bench chaos simulate mutants lock

demo: .venv/.core
	@$(BIN)/toolpost demo

# Downloads a 3.4 GB model once, and converts it.
demo-local: .venv/.local
	@model=$$($(BIN)/python scripts/make_gguf.py) && for protocol in chat messages; do \
		printf '\n=== %s ===\n' $$protocol; \
		$(BIN)/toolpost demo --model "local/$$model" --protocol $$protocol || exit 1; \
	done

# MODEL=provider/name gives it a real model, and PORT=8001 another port.
support-desk: .venv/.desk
	@$(BIN)/python -m examples.support_desk $(if $(MODEL),--model $(MODEL)) $(if $(PORT),--port $(PORT))

test: .venv/.dev
	$(PYTEST) -m 'not slow'

# Browsers, real chat clients, and kills at every point of a run.
test-slow: .venv/.dev
	$(PYTEST) -m slow

# Needs Linux and npm too. Claude Code and Codex run with no network but the gateway.
test-live: .venv/.dev .venv/.local .venv/.clients
	TOOLPOST_TEST_FRAMEWORKS=1 TOOLPOST_TEST_CLIENTS=$(CURDIR)/.venv/clients/node_modules/.bin \
		TOOLPOST_TEST_GGUF=$$($(BIN)/python scripts/make_gguf.py) $(BIN)/pytest tests/live

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The manual as a site, in site/. It fails on a broken link.
docs: .venv/.dev
	$(BIN)/python scripts/commands_page.py
	$(BIN)/python scripts/file_schema.py
	$(BIN)/mkdocs build --quiet

bench: .venv/.dev
	$(BIN)/python -m bench $(ONLY)

chaos: .venv/.dev
	$(BIN)/python tests/chaos.py

# A second run tries only what has changed. Remove mutants/ to start afresh.
mutants: .venv/.dev .venv/.mutants
	nice $(BIN)/mutmut run --max-children 1
	$(BIN)/mutmut results

# SEED=n replays one seed, and prints all that happens in it.
simulate: .venv/.dev
ifdef SEED
	@PYTHONPATH=tests $(BIN)/python -m simulation --replay $(SEED)
else
	PYTHONPATH=tests $(BIN)/python -m simulation --find
	PYTHONPATH=tests $(BIN)/python -m simulation --faults 1000000
endif

lock: .venv/pyvenv.cfg
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate --all-extras \
		--group dev --group peers --group mutants --group gguf pyproject.toml --output-file constraints.txt

.venv/pyvenv.cfg:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "toolpost needs Python 3.11+. Try: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

.venv/.core: .venv/pyvenv.cfg pyproject.toml constraints.txt
	$(INSTALL) --upgrade 'pip>=25.1'
	$(INSTALL) --editable .
	@touch $@

.venv/.dev: .venv/.core
	$(INSTALL) --editable '.[all,local]' --group dev --group peers
	@touch $@

.venv/.desk: .venv/.core
	$(INSTALL) --editable '.[server,openapi,webhooks,sql]'
	@touch $@

.venv/.local: .venv/.core
	$(INSTALL) --editable '.[local]' --group gguf
	@touch $@

.venv/.mutants: .venv/.core
	$(INSTALL) --group mutants
	@touch $@

.venv/.clients: .venv/pyvenv.cfg
	npm install --silent --prefix .venv/clients @anthropic-ai/claude-code@2.1.358 @openai/codex@0.177.3
	@touch $@
