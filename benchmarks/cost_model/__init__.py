"""Estimate a step's time on a GPU from a trace of its operators on the pretend one.

`shapes` runs a model without values, `trace` records its operators, `operators` counts what each
would cost, and `cards` plays the counts through a roofline model. `benchmarks.estimate` uses them.
"""
