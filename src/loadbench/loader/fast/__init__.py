"""Speed up a DataLoader that the user has made, and keep what it yields."""
