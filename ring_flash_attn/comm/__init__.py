"""Between ranks: the transport that moves tensors, and the agreement that comes before it."""
