"""Encoding pages at scale."""
