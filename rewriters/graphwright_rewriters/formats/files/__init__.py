"""What is common to the files of all kinds: their names, their encodings and their weights."""
