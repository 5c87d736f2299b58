PYTHON ?= python3
BIN := .venv/bin

.PHONY: train test lint

train: .venv/installed
	$(BIN)/python ppo_discrete.py --env-id CartPole-v1 --total-timesteps 1e5

test: .venv/installed
	$(BIN)/python -m pytest --numprocesses 2

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/installed: requirements.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -r requirements.txt
	touch $@
