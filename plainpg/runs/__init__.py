"""What the package adds to a script's `Run`, and to opening a saved one."""
