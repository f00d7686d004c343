"""The loader that users train with."""
