"""Planning, carrying out, storing, publishing and checking runs."""
