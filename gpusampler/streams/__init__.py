"""Streams map positions to indices, on one device. They know nothing of iteration, ranks or state."""
