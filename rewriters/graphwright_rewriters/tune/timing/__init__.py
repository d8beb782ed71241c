"""Timing a model as its user runs it: in a new process, through its usual loader."""
