"""What runs a kernel: the protocol, and the backends that need no extra."""
