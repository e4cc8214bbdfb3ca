"""The cache of keys, values and recurrent state."""

from exllamav3.cache.cache import Cache, CacheLayer, CacheLayer_fp16, CacheLayer_quant

__all__ = ["Cache", "CacheLayer", "CacheLayer_fp16", "CacheLayer_quant"]
