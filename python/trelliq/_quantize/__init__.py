"""Converting and evaluating: the text that they run on, and what they show."""
