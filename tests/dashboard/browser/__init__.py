"""The dashboard in Chromium, mounted under a path, beside live workers."""
