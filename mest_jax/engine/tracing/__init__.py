"""From the user's function to a frozen program, and programs made from others."""
