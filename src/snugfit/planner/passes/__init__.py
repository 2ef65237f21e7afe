"""Passes that rewrite a graph to need less memory or time. None of them needs a cost."""
