"""Adam and continual-learning methods, across widths and in the limit."""
