"""The study of random networks with additive and concatenating shortcuts."""
