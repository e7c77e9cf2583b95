"""Timesteps a second beside the peers, and how time and memory scale."""
