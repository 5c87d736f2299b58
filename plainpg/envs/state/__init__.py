"""What a resume needs of an env: replaying its episode, and restoring its attributes."""
