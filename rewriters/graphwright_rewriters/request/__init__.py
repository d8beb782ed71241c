"""The steps of a rewrite that join a model to its passes: settling, editing and accepting."""
