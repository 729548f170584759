"""Saved run cards, trials and traces, turned into HTML and Markdown."""
