PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed

.PHONY: run test test-gpu test-install lint bench bench-peers bench-gpu setup

# Extra Hydra overrides go in ARGS, as in: make run ARGS="regime=ord"
# The recipe of experiment=quick is tuned for the default model and task, so it applies to those alone.
# Hydra rejects overrides on both sides of an option such as -m, so an option excludes it too.
OTHER_SETUPS := -% model=% model.name_or_path=% task=% experiment=% resume=% regime=running_state regime=final_answer
run: $(READY)
	$(BIN)/python train.py $(if $(filter $(OTHER_SETUPS),$(ARGS)),,experiment=quick) $(ARGS)

# The models are tiny, so processes help where threads would not.
test: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder $(ARGS)

test-gpu: $(READY)
	$(BIN)/python -m pytest -m gpu -rs $(ARGS)

# Installs the wheel, and then this repository's last commit, into a new environment outside the checkout.
test-install: $(READY)
	$(BIN)/python -m pytest tests/installs.py $(ARGS)

# make study-record runs a study, and make study-record-seeds one of its extras. SIZE, DIR and MODELS are optional.
STUDY_OPTIONS = $(strip $(if $(SIZE),--size $(SIZE)) $(if $(DIR),--dir "$(DIR)") $(if $(MODELS),--models $(MODELS)))
study-%: $(READY)
	$(BIN)/kvlab-study $(subst -, --part ,$*) $(STUDY_OPTIONS) $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# For less, as in: .venv/bin/python benchmarks/bench.py layers --sizes small
bench: $(READY)
	$(BIN)/python benchmarks/bench.py
	$(BIN)/python benchmarks/gar.py
	$(BIN)/python benchmarks/registers.py
	$(BIN)/python benchmarks/commands.py

bench-peers: .venv-peers/.installed
	.venv-peers/bin/python benchmarks/bench.py --peers --sizes small $(ARGS)

bench-gpu: $(READY)
	@$(BIN)/python -c 'import sys, torch; sys.exit(None if torch.cuda.is_available() else "bench-gpu needs a CUDA GPU.")'
	$(BIN)/python benchmarks/gpu.py $(ARGS)

.venv-peers/.installed: pyproject.toml benchmarks/peers.txt
	$(PYTHON) -m venv --clear .venv-peers
	.venv-peers/bin/python -m pip install --quiet --requirement benchmarks/peers.txt --editable .
	touch $@

setup: $(READY)

$(READY): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 15))' \
		|| { echo "kvlab needs Python 3.15 or later. Name one, as in: make PYTHON=python3.15 run"; exit 1; }
	$(PYTHON) -m venv --clear .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
