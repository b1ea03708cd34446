"""What a project's key may ask for, and what it lends to a transfer."""
