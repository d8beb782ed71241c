"""TFRT CoreRT programs: lowering a graph to one, printing it, and running it."""
