"""Loading and launching an image on the emulator."""
