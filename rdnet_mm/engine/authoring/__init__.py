"""Writing configs: for `swap`, and for `new`."""
