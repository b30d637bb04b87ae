"""MoBA on one device: choosing chunks, and attending to the chosen ones.

`interface` says what is needed. `plain` provides it in PyTorch, and `gathered` in Triton.
"""
