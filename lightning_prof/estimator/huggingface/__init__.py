"""Estimates a Hugging Face model from a short config, with no weights and no code from the user."""
