"""Reads what people paste: error text, kernel names and profiler tables."""
