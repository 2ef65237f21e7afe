"""Renders a run as one HTML page, from its JSON records."""
