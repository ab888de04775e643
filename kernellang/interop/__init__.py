"""Running code that was written for NKI."""
