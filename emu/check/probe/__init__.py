"""Measuring an unknown matrix unit as a black box."""
