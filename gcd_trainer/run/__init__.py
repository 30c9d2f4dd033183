"""The run directory and its files: configuration, checkpoint, tables, report and export."""
