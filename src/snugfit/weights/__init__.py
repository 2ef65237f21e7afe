"""Weights that stay in files or packed form, and the scratch memory that tensors are paged to."""
