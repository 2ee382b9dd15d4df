"""Where input files come from: listing, archives and remote stores."""
