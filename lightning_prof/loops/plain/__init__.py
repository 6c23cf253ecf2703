"""The adapter for a loop with no Trainer: it follows the loop's calls to torch."""
