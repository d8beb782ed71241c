"""The variables, tables and seeds from which each model starts."""
