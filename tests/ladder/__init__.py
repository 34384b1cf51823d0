"""Rungs 2 to 6 of the check ladder, which vouches for the CUDA backend where there is no GPU."""
