"""Reads config files and `--override`s, for every command that takes them."""
