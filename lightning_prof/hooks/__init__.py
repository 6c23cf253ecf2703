"""What the profiler attaches to a process: one file for each library, the table of all hooks, and their installer."""
