"""Models of the infinite-width limit, which Causal, FixedPoint and Exact share."""
