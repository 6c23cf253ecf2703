"""The stack sampler: when to look at a thread, how to read it, and what its stack means. It needs no torch."""
