"""Time attention on one GPU, beside PyTorch's kernels and FlashAttention-3.

    pip install fa3-fwd==0.0.3    # Optional: FlashAttention-3's forward.
    python benchmarks/kernels.py --json kernels.json --plot kernels.png

A shape is (batch, tokens, heads, head size). Times include the host's. Memory is the peak that a
call allocates. "ours" is the fastest of our own kernels, and never the `vendor` back end.
"""

# Importing this file does nothing: transformers imports whatever is called `kernels`.
if __name__ == "__main__":
    from common.kernels_race import main

    main(__doc__)
