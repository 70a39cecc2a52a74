"""From questions to text, and from text to token ids."""
