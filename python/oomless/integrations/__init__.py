"""Adapters for other libraries. Each imports its own only when it is imported."""
