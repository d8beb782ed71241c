"""Training: quicker steps, in a graph that keeps its variables and its effects."""
