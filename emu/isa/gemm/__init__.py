"""The tuned matrix product.

SIMD tiles compute every output on the assumption that its operands are of ordinary size. Where that fails, or a
result is NaN, they leave a NaN, and the general loop computes that one output again with no assumptions.
"""
