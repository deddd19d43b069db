"""Hayes and Kanan's puzzles: their data, their networks and Rel-AIR's front end."""
