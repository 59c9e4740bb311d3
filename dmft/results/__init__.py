"""A Solution: how it is measured from the replicas' runs, its error bars, and its file."""
