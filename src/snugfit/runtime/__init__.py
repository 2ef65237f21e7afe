"""Runs a plan: the arena, the kernels and the memory meter."""
