"""What went wrong with locks, and how much they were contended, kept in the locks' backend."""
