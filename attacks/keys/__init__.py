"""Steps that guess or recover a secret key."""
