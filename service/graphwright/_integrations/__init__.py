"""Rewriting from inside a running job."""
