"""Work that reaches outside the process: streams, checkpoints and files."""
