"""Who holds which tokens, who sees whom, and what must travel. No kernels, no process groups."""
