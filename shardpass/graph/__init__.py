"""A module as plain Python objects: read once, worked on, and written once."""
