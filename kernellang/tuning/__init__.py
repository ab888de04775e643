"""Searches by modelled time: over a kernel's constants, and over machines and shapes."""
