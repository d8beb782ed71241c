"""Transforms: recipes of the Graph Transform Tool, where no other pass does the job."""
