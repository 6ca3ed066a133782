"""Tables and plots of stored runs: DataFrames first, and then text for the terminal and for papers."""
