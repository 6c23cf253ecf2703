"""Estimates the memory and speed of a run before it starts. `estimator.py` is the place to begin reading."""
