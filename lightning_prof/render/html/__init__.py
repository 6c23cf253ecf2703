"""The report as a web page, and inside a notebook."""
