"""Rewrites of an annotated program that trade time for memory: recomputation, offloading and microbatches."""
