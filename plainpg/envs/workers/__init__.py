"""--async-envs: the processes that step a share of the envs, and how they talk."""
