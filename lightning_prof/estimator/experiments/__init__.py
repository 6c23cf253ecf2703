"""Gets the module, its batch and its settings out of a LightningCLI config or a script."""
