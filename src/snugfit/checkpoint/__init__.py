"""Contracts, and checkpoints that resume exactly."""
