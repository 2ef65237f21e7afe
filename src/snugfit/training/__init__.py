"""The job behind `snugfit train`."""
