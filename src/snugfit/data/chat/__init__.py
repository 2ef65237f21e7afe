"""Formats conversations with a chat template, each answer as the model would generate it."""
