"""What profiles and `kernellang inspect` show of a lowered program."""
