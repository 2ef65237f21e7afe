"""A budget for the training loops of other libraries."""
