"""`solve`, the solvers, and how their replicas are run, joined and differentiated."""
