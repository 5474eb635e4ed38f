"""The library and its peers, side by side in one process: `make bench`."""
