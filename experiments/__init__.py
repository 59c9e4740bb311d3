"""One script for each scientific question. Run one as `python -m experiments.NAME`."""
