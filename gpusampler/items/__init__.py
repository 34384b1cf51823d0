"""The kinds of items that a blend can count, one a file. None knows of blends, laps or ranks."""
