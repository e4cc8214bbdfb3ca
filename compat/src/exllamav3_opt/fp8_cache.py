"""The cache's 8-bit floating-point type."""

from exllamav3.cache import CacheLayer


class CacheLayer_fp8(CacheLayer):
    """A `layer_type`: E4M3 keys and values, with a scale for each token and head. Attention reads them directly."""

    _type = "fp8"
