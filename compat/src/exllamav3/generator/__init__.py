"""Generating text."""

from exllamav3.generator.async_generator import AsyncGenerator, AsyncJob
from exllamav3.generator.generator import Generator
from exllamav3.generator.job import Job

__all__ = ["AsyncGenerator", "AsyncJob", "Generator", "Job"]
