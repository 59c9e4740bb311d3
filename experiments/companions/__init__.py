"""The companion theories beside real training, and the geometry of what the limit learns."""
