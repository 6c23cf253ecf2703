"""Runs a training step on tensors with shapes and no values, and records what each operator allocates and computes."""
