"""Profiles of what ran: the path that a run takes through its program, and recordings of many launches."""
