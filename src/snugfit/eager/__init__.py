"""What a trace cannot follow, run by eager PyTorch inside a plan."""
