"""One reader for each collection. A reader only turns a download into manifest rows."""
