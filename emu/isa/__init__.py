"""What a chip computes: targets, matrix units, scalar arithmetic, and their tuned loops."""
