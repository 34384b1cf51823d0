"""The ways to deal a blend's items to ranks and micro-batches, one a file. None knows what an item is."""
