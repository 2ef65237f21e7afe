"""The search for what to keep, recompute, page and spill."""
