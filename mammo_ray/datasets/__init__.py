"""The stored format of a dataset, and how its patients and pictures are recognised."""
