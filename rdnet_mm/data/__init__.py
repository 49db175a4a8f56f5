"""Read images, labels and splits from disk. Nothing here needs an mm package."""
