"""From a data file to batches."""
