"""Number formats, rounding, packing and tensor files."""
