"""`train.exact`: sums and an update that give the same bits on any layout."""
