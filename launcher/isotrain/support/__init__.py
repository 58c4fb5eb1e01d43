"""What every other package needs: errors, randomness and the machine."""
