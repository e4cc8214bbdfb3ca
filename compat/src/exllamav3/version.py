"""The version of ExLlamaV3 whose interface this is. Trelliq's own is `trelliq.__version__`."""

__version__ = "1.4.1"
