"""Quantizes frozen weights: ranges, statistics from data, and rounding."""
