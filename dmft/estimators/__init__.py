"""The ways to hold an array of weights and what it learns. Nothing else knows which is in use."""
