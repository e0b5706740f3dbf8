"""Where the rows are, and the passes over them."""
