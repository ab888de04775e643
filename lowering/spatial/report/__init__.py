"""What profiles and `kernellang inspect` show of an image."""
