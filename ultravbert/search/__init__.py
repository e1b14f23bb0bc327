"""The index of pages, and the web page that searches it."""
