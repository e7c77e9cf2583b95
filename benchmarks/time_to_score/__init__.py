"""Seconds from launch to a given return, beside Stable-Baselines3."""
