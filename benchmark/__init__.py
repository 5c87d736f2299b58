"""Sweeps, comparisons and speed measurements. They start the scripts as subprocesses and read their run directories."""
