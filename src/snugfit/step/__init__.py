"""The training step that users call."""
