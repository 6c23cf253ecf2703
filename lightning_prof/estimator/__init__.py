"""Estimates the memory and speed of a run before it starts. `api.py` is the place to begin reading."""
