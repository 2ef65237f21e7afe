"""From a graph to a plan: passes, search, placement and the verifier."""
