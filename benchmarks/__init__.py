"""Measurements that are too slow or too noisy for the tests. Run them from the checkout's root."""
