"""JSON text, JSON Schemas, and the way to them from type hints."""
