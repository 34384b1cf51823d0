"""What all samplers share: iteration, read-ahead, ranks, the device, fork and pickle, and state."""
