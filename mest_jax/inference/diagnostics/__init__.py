"""How far a fit can be trusted: regularity, bias, influence and rates."""
