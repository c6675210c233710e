"""What every other part needs: errors, argument checks, limits, safe writes and progress bars."""
