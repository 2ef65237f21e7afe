"""Checkpoints from which training resumes bit for bit, and contracts of what is trainable."""
