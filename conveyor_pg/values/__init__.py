"""The values that cross the public API. None of them does any I/O."""
