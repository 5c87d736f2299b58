"""The command line: its spellings, the ranges of its values, what saved runs add to it, and --evaluate."""
