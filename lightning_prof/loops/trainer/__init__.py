"""The adapter for a Lightning Trainer: all that depends on its action names or private fields.

It tells classes by name, never by `isinstance`, so that a `pytorch_lightning` Trainer works like a `lightning.pytorch`
one.
"""
