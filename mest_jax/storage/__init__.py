"""Files that outlive a process: checksummed records, and the checkpoints made of them."""
