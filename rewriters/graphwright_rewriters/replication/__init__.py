"""Replicated regions, made fit to run on a CPU."""
