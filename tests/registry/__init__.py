"""One row for each family and each model. The generic tests run on every row."""
