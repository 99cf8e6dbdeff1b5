"""What each model family makes of media: placeholders, pixels and positions."""
