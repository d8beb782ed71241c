"""The processes that hold TensorFlow, for the server, batches and local calls alike."""
