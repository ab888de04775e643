"""The checks of a run: its values (`screening`, `nan_watch`), and its indices and conditions (`steering`)."""
