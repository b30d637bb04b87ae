"""MoBA on one device: choosing chunks, and attending to the chosen ones.

`interface` says what is needed. `torch` and `triton` provide it.
"""
