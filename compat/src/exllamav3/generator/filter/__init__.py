"""Limits on a job's next token."""

from exllamav3.generator.filter.filter import Filter
from exllamav3.generator.filter.llguidance import LLGuidanceFilter

__all__ = ["Filter", "LLGuidanceFilter"]
