"""What users build. Each class checks its arguments, and hands an order to the runtime."""
