"""What is done to a script or a run folder from outside. Installed, this is `onefile_rl`."""
