"""Shapes of graph that TensorFlow's optimizers get wrong, each with the edge that breaks it up."""
