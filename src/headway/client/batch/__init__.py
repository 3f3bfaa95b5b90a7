"""What `headway batch` does, as a client of the Batch API."""
