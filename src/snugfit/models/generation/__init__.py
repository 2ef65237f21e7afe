"""Generates text a token at a time, within a budget."""
