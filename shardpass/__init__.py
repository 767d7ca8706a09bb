"""A stand-alone SPMD partitioner for StableHLO."""
