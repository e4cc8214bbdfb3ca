"""exllamav3-inference's interface on the Trelliq engine. docs/migrating.md lists the differences."""

from exllamav3_opt.compile import compile_components
from exllamav3_opt.fp8_cache import CacheLayer_fp8
from exllamav3_opt.generator import SlimGenerator, StreamChunk
from exllamav3_opt.integration import LLMConfig, OptimizedLLM
from exllamav3_opt.prefix_cache import PrefixCache
from exllamav3_opt.tensor_pool import TensorPool

__all__ = [
    "CacheLayer_fp8",
    "LLMConfig",
    "OptimizedLLM",
    "PrefixCache",
    "SlimGenerator",
    "StreamChunk",
    "TensorPool",
    "compile_components",
]
