"""What a program from JAX keeps outside its module: the callbacks of `custom_partitioning`, and its devices."""
