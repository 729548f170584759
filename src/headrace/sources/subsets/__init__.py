"""The part of a source that the options `bbox`, `dates` and `variables` choose."""
