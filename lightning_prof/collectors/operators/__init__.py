"""Records one real step's operators, with their shapes, types and lines."""
