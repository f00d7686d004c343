"""Many ranks: their agreement, their collectives, and the job files that start them."""
