"""Runs the user's program for `tune` and `estimate`, in a process that cannot change the user's files."""
