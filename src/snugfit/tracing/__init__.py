"""From PyTorch to a graph."""
