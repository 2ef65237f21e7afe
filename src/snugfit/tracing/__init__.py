"""Traces a PyTorch step into a graph."""
