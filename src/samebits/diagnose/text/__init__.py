"""From files as people keep them to the few lines that matter, in bounded memory."""
