"""What users build. Iteration, read-ahead, ranks, devices and state each exist once, for all samplers."""
