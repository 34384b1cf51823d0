"""Metric files: reading what users have, and writing without risk to what is there."""
