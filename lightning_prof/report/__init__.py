"""The Report and its sections. Attribute names are the keys of report.json, and docstrings make docs/reference.md."""
