"""The runner, its training loops, and what they are built from."""
