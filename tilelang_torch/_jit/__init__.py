"""Running users' tile programs."""
