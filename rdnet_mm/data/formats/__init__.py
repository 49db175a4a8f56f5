"""The label formats that `new` and the data sets read."""
