"""The routes about models and tokens, as TabbyAPI has them."""
