"""OpenAI's chat and text completions, with TabbyAPI's fields."""
