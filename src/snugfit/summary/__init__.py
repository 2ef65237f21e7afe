"""Summarises a model's parameters and memory, and what a batch costs in each layer."""
