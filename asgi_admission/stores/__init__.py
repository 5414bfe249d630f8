"""Limits that several processes share: one small protocol (`base`), files and Redis."""
