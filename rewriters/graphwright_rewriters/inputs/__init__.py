"""Samples and made-up inputs, for whoever runs a model: to verify, time, calibrate or warm up."""
