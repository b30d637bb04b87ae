"""The registered op behind every public attention function.

`call` gathers the arguments, where `torch.compile` traces and nothing may raise. Everything that
can fail, or that reads data, happens inside the op: in `examine`, then in `run`.
"""
