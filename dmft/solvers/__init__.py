"""`solve`, its Solution, one module for each solver, and the sampling that they share."""
