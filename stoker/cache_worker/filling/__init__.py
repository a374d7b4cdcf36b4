"""How a missing block gets here."""
