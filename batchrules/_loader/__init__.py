"""Builds, caches, tries and loads the compiled library, and switches its rules."""
