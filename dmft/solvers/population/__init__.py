"""A population of neurons: how it is drawn, how it trains, and its lazy correction."""
