"""The Jinja2 templates for all that Olane says to a model."""
