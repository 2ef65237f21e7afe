"""A step as plain data: values, operations and their costs. Nothing here imports torch."""
