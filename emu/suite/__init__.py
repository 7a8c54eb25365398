"""Running tables of cases."""
