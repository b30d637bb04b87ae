"""Runs a plan on a process group.

Each strategy has `forward(q, k, v, plan, ranks, kernels) -> (out, lse)` and
`backward(saved, k, v, plan, ranks, kernels, key_grads) -> (dq, dk, dv)`, in the kernels' shapes.
"""
