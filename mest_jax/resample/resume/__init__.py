"""Writing a job to its checkpoint, and taking it up again."""
