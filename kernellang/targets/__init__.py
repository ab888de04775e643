"""What a target is and how one is chosen: the protocol, machine files, options, and the arrays that a target takes."""
