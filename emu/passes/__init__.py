"""Kernel in, kernel out."""
