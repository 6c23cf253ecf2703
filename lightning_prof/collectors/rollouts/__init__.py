"""Finds rollouts from the calls of environments, and the policy's time between those."""
