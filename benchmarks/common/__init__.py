"""What the benchmarks share. Only `transport` imports the package at once: the process that runs
its namesake imports the others too."""
