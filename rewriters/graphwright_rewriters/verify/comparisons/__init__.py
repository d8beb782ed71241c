"""The course through the five steps, for one signature of two graphs."""
