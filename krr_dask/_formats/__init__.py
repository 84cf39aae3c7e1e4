"""What stored work is known by, and the records that it holds. Nothing here may change within a format."""
