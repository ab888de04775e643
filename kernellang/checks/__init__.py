"""Findings over a finished trace."""
