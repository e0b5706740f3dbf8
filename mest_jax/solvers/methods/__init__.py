"""The methods, each a step for the one loop."""
