"""Applies an optimizer's update a weight at a time, inside a plan."""
