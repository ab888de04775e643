"""Where elements lie: lanes, tile layouts and pages of DRAM."""
