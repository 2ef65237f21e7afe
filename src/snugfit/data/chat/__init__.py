"""Writes conversations by a chat template, each answer as the model would have to generate it."""
