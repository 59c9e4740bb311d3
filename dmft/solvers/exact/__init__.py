"""The limits that need no sampling."""
