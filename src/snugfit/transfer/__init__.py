"""Transfer learning: per-layer statistics, and strategies that freeze and unfreeze layers."""
