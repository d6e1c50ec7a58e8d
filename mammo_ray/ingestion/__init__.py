"""From files to a dataset: tables, readers, extraction and audits."""
