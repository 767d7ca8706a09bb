"""Tests a back end with small programs, and finds the limits of a target that avoid its faults."""
