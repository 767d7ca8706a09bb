"""The JAX programs that the benchmarks partition. `cache` gives their modules, without importing JAX."""
