"""Tables that are larger than memory, and their checkpoints."""
