"""The built-in plugins. They use only what any plugin can use."""
