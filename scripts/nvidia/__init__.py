"""Recording single instructions on an NVIDIA Hopper GPU."""
