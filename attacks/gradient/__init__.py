"""Attacks that follow the gradient of the attacker's model."""
