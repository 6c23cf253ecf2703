"""The kernel's part in the sandbox. It runs before the user's Python starts, and uses the standard library alone."""
