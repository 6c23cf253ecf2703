"""What a step's operators mean, whether they come from the record of a run or from a trace."""
