"""Which job and which run a report folder belongs to."""
