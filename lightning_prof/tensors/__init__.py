"""Counting and copying tensors and modules, for the collectors and the estimator alike."""
