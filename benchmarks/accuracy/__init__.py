"""The parts of the benchmarks that train on real data: the data, the training runs and SMP."""
