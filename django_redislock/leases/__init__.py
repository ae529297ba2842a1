"""A lease's life: taking it, the scopes that it covers, and its end."""
