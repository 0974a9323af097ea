"""The small process that is the parent of one rank, and what it says to hvdrun."""
