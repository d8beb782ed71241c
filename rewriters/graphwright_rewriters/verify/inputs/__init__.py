"""Step 2: the inputs of each trial, supplied by the user or made up to suit the model."""
