"""Random StableHLO programs with one right answer, and the means to run and shrink them. See tools/fuzz.py."""
