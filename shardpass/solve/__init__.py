"""Deciding layouts: the problem, propagation, and the search."""
