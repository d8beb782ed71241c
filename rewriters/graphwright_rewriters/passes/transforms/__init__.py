"""The transforms of the Graph Transform Tool that no other pass stands for."""
