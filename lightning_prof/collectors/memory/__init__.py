"""The peak of memory, its parts, its growth and its owners."""
