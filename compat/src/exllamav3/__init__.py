"""ExLlamaV3's interface on the Trelliq engine. docs/migrating.md lists the differences."""

from exllamav3.cache import Cache, CacheLayer_fp16, CacheLayer_quant
from exllamav3.generator import AsyncGenerator, AsyncJob, Generator, Job
from exllamav3.generator.filter import Filter, LLGuidanceFilter
from exllamav3.generator.sampler import (
    AdaptivePSampler,
    ArgmaxSampler,
    CategoricalSampler,
    ComboSampler,
    CustomSampler,
    DefaultSampler,
    GreedySampler,
    GumbelSampler,
    Sampler,
    TopKSampler,
    TopPSampler,
)
from exllamav3.model import Config, Model
from exllamav3.tokenizer import MMEmbedding, Tokenizer
from exllamav3.version import __version__

__all__ = [
    "AdaptivePSampler",
    "ArgmaxSampler",
    "AsyncGenerator",
    "AsyncJob",
    "Cache",
    "CacheLayer_fp16",
    "CacheLayer_quant",
    "CategoricalSampler",
    "ComboSampler",
    "Config",
    "CustomSampler",
    "DefaultSampler",
    "Filter",
    "Generator",
    "GreedySampler",
    "GumbelSampler",
    "Job",
    "LLGuidanceFilter",
    "MMEmbedding",
    "Model",
    "Sampler",
    "Tokenizer",
    "TopKSampler",
    "TopPSampler",
    "__version__",
]
