"""A run as one HTML page, from plain records."""
