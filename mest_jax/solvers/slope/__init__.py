"""Whether the Jacobian is the real slope of the equations, and what to use if not."""
