"""Builds a `tokenizers` tokenizer from a model folder's files."""

import mmap
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import pre_tokenizers

from trelliq import _files
from trelliq._errors import OutOfMemoryError

_LONG_TEXT = 4096  # Characters.
_PARSING_BYTES = 32 << 20
_PARSING_FACTOR = 20
_ADDED_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def named_tokens(folder: Path, config: Mapping[str, Any]) -> dict[str, str]:
    """bos_token, eos_token and their like, which templates use as variables."""
    older = _files.read_object(folder / "special_tokens_map.json")
    # A config that lists its added tokens is the newer format, in which the separate map is only a copy.
    entries = {**older, **config} if "added_tokens_decoder" in config else {**config, **older}
    if isinstance(extra := config.get("extra_special_tokens"), dict):
        entries |= extra
    contents = {name: entry.get("content") if isinstance(entry, dict) else entry for name, entry in entries.items()}
    return {name: text for name, text in contents.items() if name.endswith("_token") and isinstance(text, str)}


def read_backend(folder: Path, config: Mapping[str, Any], named: Mapping[str, str]) -> tokenizers.Tokenizer:
    path = folder / "tokenizer.json"
    source = _files.read_text(path)
    _check_memory_to_parse(path, len(source))
    try:
        backend = tokenizers.Tokenizer.from_str(source)
    except MemoryError:
        raise
    except Exception as error:  # The library raises nothing more specific.
        raise _files.damaged(path, error) from None
    backend.no_truncation()
    backend.no_padding()
    _update_sentencepiece(backend, config)
    try:
        _add_configured_tokens(backend, config, named)
    except (TypeError, ValueError, KeyError, AttributeError) as error:
        raise _files.damaged(folder / "tokenizer_config.json", f"its added tokens are malformed ({error})") from None
    return backend


def ids_of(backend: tokenizers.Tokenizer, text: str, add_special_tokens: bool) -> list[int]:
    if len(text) < _LONG_TEXT:
        return list(backend.encode(text, add_special_tokens=add_special_tokens).ids)
    # Only this form lets go of the GIL, which other requests' streams need. It also starts the library's threads.
    return list(backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)


def token_speller(backend: tokenizers.Tokenizer) -> Callable[[int], bytes]:
    """The library decodes only to text, in which a part of a character is lost."""
    added = {token: entry.content for token, entry in backend.get_added_tokens_decoder().items()}
    decoder = backend.decoder
    is_byte_level = decoder is not None and decoder.decode(["aĠ"]) == "a "
    # Byte-level vocabularies write a visible byte as itself, and number the others from U+0100.
    invisible = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
    to_latin1 = dict(enumerate(invisible, 0x100))

    def spell(token: int) -> bytes:
        piece: str = backend.id_to_token(token) or ""
        if decoder is None or token in added:
            return added.get(token, piece).replace("▁", " " if not piece.strip("▁") else "▁").encode()
        if is_byte_level and max(latin1 := piece.translate(to_latin1), default="") <= "\xff":
            return latin1.encode("latin-1")
        if re.fullmatch("<0x[0-9A-F]{2}>", piece):
            return bytes.fromhex(piece[3:5])
        # After another token, since a decoder may strip the first one's space.
        return str(decoder.decode(["a", piece]))[1:].encode()

    return spell


def _check_memory_to_parse(path: Path, size: int) -> None:
    """The library aborts the process if an allocation fails, so ask for the room first."""
    needed = _PARSING_BYTES + _PARSING_FACTOR * size
    try:
        mmap.mmap(-1, needed, flags=mmap.MAP_PRIVATE).close()
    except OSError:
        raise OutOfMemoryError(
            f"Reading {path} needs about {needed >> 20} MiB of host memory, which this process can't get. "
            "Free some, or raise its limit."
        ) from None


def _update_sentencepiece(backend: tokenizers.Tokenizer, config: Mapping[str, Any]) -> None:
    """Older Llama files put a space after every control token. As in transformers, the config decides that instead."""
    is_llama = config.get("tokenizer_class") in ("LlamaTokenizer", "LlamaTokenizerFast")
    if not is_llama or backend.normalizer is None or backend.normalizer.normalize_str("a b") != "▁a▁b":
        return
    scheme = "never" if config.get("add_prefix_space") is False else "always" if config.get("legacy") else "first"
    backend.normalizer = None
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)


def _add_configured_tokens(backend: tokenizers.Tokenizer, config: Mapping[str, Any], named: Mapping[str, str]) -> None:
    """Fine-tunes often declare their control tokens in tokenizer_config.json alone."""
    known = {token.content for token in backend.get_added_tokens_decoder().values()}
    declared = sorted((config.get("added_tokens_decoder") or {}).items(), key=lambda item: int(item[0]))
    for _, entry in declared:
        if entry["content"] not in known:
            flags = {flag: entry[flag] for flag in _ADDED_TOKEN_FLAGS if flag in entry}
            backend.add_tokens([tokenizers.AddedToken(entry["content"], **flags)])
            known.add(entry["content"])
    listed = [*(config.get("additional_special_tokens") or ()), *(config.get("extra_special_tokens") or ())]
    texts = [*named.values(), *(entry for entry in listed if isinstance(entry, str))]
    # A token that the vocabulary lacks has no embedding, so it is better left as text.
    if new := [text for text in texts if text not in known and backend.token_to_id(text) is not None]:
        backend.add_special_tokens(new)
