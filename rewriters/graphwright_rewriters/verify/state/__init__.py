"""Step 3: the variables, tables and seeds from which each model starts."""
