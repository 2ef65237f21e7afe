"""Hugging Face models: loading, adapters and saving."""
