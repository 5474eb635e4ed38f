"""Models whose members are the keys of a data frame."""
