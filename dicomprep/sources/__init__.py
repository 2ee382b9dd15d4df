"""Where input files come from: folders, remote stores and archives, behind one interface."""
