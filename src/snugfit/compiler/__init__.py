"""Compiles a model and a batch into a planned step that fits the budget."""
