# Each target does its own set-up: a venv, the pinned dependencies and the Temporal CLI.
# MODEL names a model at OPENAI_BASE_URL. It may cost money, so only the command line can set it.
MODEL =
DEMO ?= $(if $(MODEL)$(filter command,$(origin OPENAI_BASE_URL)),supervisor,research)
ONLY ?= not rare
BIN := .venv/bin
# CLI_DIR is a folder with another `temporal` to use.
export PATH := $(if $(CLI_DIR),$(abspath $(CLI_DIR)):)$(CURDIR)/.venv/bin:$(CURDIR)/.tools/bin:$(PATH)
# The tests start hundreds of processes, each of which would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test heavy interop soak chaos campaign fuzz bench lint docs setup

demo:
	@test -f dev/demos/$(DEMO).py || { echo "error: DEMO must be supervisor, research, trip, resume or code_race" >&2; exit 2; }
	@test -z "$(MODEL)" -o $(DEMO) = supervisor || { echo "error: only DEMO=supervisor takes a MODEL" >&2; exit 2; }
	@dev/scripts/setup demo
	@$(BIN)/python -m dev.demos.$(DEMO) $(if $(MODEL),--model "$(MODEL)")

# The tests mostly wait, so there are more processes than most machines have cores.
test: setup
	$(BIN)/pytest -q -n 4 --dist worksteal -m "not heavy" tests

heavy: setup
	$(BIN)/pytest -q -n 4 --dist worksteal -m "heavy and ($(ONLY))" tests

interop: setup
	$(BIN)/pytest -q -n 3 --dist loadfile -m "$(ONLY)" dev/interop

soak: setup
	$(BIN)/pytest -q -n 3 --dist worksteal -m "$(ONLY)" dev/chaos

chaos: setup
	$(BIN)/python -m dev.chaos $(CHAOS)

campaign: setup
	$(BIN)/python -m dev.chaos.campaign $(CAMPAIGN)

fuzz: setup
	$(BIN)/python -m dev.fuzz $(FUZZ)

bench: setup
	@$(BIN)/python dev/scripts/install $(BIN)/python -c constraints.txt -e '.[bench]'
	$(BIN)/python -m dev.benchmarks $(BENCH)

docs: setup
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

setup:
	@dev/scripts/setup
