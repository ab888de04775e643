"""`kl.compare` and `kl.capture`: whether a result is right, and where it went wrong."""
