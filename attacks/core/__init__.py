"""What every attack stands on: threats, views, norm balls, the gradient engine and the query oracle."""
