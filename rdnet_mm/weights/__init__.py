"""Finding, reading and strictly loading weights. Nothing here needs an mm package."""
