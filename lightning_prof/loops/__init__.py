"""What drives the engine: the only code that knows a Trainer, or wraps a training loop's calls to torch."""
