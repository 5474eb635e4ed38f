"""The one reader of rows, the constraints that it checks, and sums and statistics."""
