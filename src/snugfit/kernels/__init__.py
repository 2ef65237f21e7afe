"""The kernels that run a graph's operations, and the registry that lists them."""
