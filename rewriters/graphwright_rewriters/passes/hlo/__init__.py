"""Passes on XLA HLO modules."""
