"""Readers of the file formats that data comes in: JSON, CSV, Parquet, Excel and text."""
