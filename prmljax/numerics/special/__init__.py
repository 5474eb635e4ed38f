"""Special functions, and the log densities, tails and quantiles built from them."""
