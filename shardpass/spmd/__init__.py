"""Building per-device code, and working on it once it is built."""
