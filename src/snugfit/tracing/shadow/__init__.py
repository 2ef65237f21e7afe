"""Runs the user's Python again in each step, on stand-ins, to check that a trace still holds.

A trace logs each call that the user's code makes of PyTorch. A shadow run answers those calls from
the log, and computes nothing. If the code asks for the same calls, it would give the same graph,
however it reached its values. Terra (Kim et al., NeurIPS 2021) calls this a skeleton program.
"""
