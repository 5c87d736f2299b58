"""Envs that step a whole batch at once: vector envs, EnvPool, robot simulators and PettingZoo."""
