"""Derivatives of a solve where plain autodiff would be wrong, or would not fit in memory."""
