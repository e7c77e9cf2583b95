"""Measurements. They are not installed: run them with `python -m` from the root of a checkout."""
