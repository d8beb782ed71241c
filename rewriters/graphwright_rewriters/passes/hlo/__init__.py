"""HLO modules: parallel execution on XLA's CPU backend."""
