"""The account of costs: a run's steady time, or a trace's lost time, divided once into rows.

`costs.py` has the rows. `runs.py` and `traces.py` fill them in, and a finding then claims those that share a remedy.
"""
