"""Tasks and graders, and scoring answers token by token."""
