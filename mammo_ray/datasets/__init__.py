"""The stored dataset, its audits, and one reader for each collection."""
