"""Runs the code that a trace cannot follow in eager PyTorch, inside a plan."""
