"""Turns traces into memory, speed, the largest batch and the changes that would make a run fit."""
