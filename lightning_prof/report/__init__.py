"""The Report: its sections, and how it is written and read. Private, and free of torch."""
