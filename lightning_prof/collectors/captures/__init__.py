"""Traces, NVTX ranges and call graphs of a window of steps."""
