"""How the doctors of one job reach each other, with no torch and no process group."""
