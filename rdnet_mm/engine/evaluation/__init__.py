"""The validation and test loops, and the files that they write."""
