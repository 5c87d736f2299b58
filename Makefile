PYTHON ?= python3
BIN := .venv/bin

DEVICE ?= cuda

.PHONY: train check test lint gpu

train: .venv/requirements-train.installed
	$(BIN)/python ppo_discrete.py --env-id CartPole-v1 --total-timesteps 1e5

check: .venv/requirements.installed
	$(BIN)/python -m pytest --numprocesses 2 --dist loadgroup -m "not slow"

# One more process than two cores, because these tests also wait for Slurm, W&B and signals.
test: .venv/requirements.installed
	$(BIN)/python -m pytest --numprocesses 3 --dist loadgroup

lint: .venv/requirements.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# In the machine's own Python, which has its build of torch, the rest of what training needs, and pytest.
gpu:
	$(PYTHON) -m benchmark.speed.gpu --device $(DEVICE)

.venv/%.installed: %.txt requirements-train.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -r $<
	touch $@
