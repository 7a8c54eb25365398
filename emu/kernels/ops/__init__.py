"""The op library. Importing it enrols every op."""

from emu.kernels.ops import arithmetic, casts, layout, logic, products

__all__ = ["arithmetic", "casts", "layout", "logic", "products"]
