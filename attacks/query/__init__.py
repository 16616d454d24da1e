"""Attacks that only query the deployed model."""
