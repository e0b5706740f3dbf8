"""What the caller passed, checked: model kinds, parameters and data."""
