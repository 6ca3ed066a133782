"""Hook points in a forward pass, at which values are recorded or edited."""
