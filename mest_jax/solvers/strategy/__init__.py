"""Which methods to try, from where, and in what order."""
