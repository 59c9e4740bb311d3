"""The ways to run a network's `forward`: on plain arrays, on the limit's pairs, and backwards."""
