"""From rows to examples: recognising what a table's columns mean."""
