"""What every public object shares: pytrees, input checks, base classes and statistics."""
