"""Batch rules: each turns a histogram of samples into rows, and knows nothing of blends or ranks."""
