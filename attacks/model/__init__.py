"""Steps that edit, replace or unmask the attacker's copy of the model."""
