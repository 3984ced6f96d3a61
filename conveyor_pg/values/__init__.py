"""The values that cross the public API."""
