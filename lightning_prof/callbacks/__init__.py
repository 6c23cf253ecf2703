"""The public callbacks. They hold options, and leave the work to the engine."""
