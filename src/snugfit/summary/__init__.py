"""What a model holds, and what a batch costs in each of its layers."""
