"""Passes that see all the iterations of a loop at once."""
