"""The life of a run, in any loop. Private, and free of Lightning."""
