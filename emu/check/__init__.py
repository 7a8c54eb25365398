"""Comparing tensors, and verifying a device against the model."""
