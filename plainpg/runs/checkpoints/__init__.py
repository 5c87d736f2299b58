"""What the package adds to a checkpoint, and how one of any release is opened."""
