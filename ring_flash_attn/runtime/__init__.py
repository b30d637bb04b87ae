"""From a public function's arguments to its kernels, in the order in which a call goes.

call      gathers the arguments, where torch.compile traces and nothing may raise
op        the registered op, and autograd
run       finds the call's Plan, and has the ranks agree
validate  for a new kind of call: checks it and makes its Spec, with `shards` for the tokens
plan      chooses the route, and keeps a Program for each pass
program   binds a Schedule to a back end, and executes it

`dtensor` unwraps tensor-parallel inputs, and `padding` hides rows without tokens. `gather` and
`trade` are collectives of their own, outside that path.
"""
