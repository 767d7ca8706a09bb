"""Rewriting a whole module's annotations from one dialect to the other, in place and without partitioning."""
