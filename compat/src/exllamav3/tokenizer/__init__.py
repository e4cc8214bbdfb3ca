"""Text and pictures as token ids."""

from exllamav3.tokenizer.mm_embedding import MMEmbedding
from exllamav3.tokenizer.tokenizer import Tokenizer

__all__ = ["MMEmbedding", "Tokenizer"]
