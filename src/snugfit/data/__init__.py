"""Reads data sets, and turns their rows into examples and batches."""
