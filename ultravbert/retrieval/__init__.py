"""Encoding queries and pages, scoring them, and measuring the result."""
