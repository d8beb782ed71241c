"""Views of reports, for people."""
