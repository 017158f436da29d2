"""From files and datasets to rows: JSON, tables, workbooks and the hub."""
