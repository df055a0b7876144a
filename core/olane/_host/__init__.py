"""The host, and how it finds its plugins."""
