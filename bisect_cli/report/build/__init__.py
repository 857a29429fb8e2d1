"""From an outcome to the report. Every sentence about the verdict is written here."""
