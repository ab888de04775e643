"""What a profile says beyond its totals, and its views: terminal, notebook, page and Perfetto trace."""
