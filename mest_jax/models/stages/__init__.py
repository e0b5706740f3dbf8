"""A model's stages, from the inputs that they want to the rows that they read."""
