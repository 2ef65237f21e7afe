"""Runs a model without training it, to evaluate it or to predict."""
