"""What every defense stands on: the contract, keys, networks and training."""
