"""The commands as Python functions. They run in the caller's process."""
