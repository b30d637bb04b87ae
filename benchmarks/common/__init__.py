"""What the benchmarks share. Most modules import the package late or never, because the process
that runs its namesake imports them too."""
