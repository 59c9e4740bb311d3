"""The limit, solved in time order."""
