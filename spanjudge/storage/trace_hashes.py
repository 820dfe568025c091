"""A column of the spans' tight files with each trace's sample hash, which a pass over the store would else compute."""

import hashlib

import pyarrow as pa

TRACE_HASH = pa.field("trace_hash", pa.float64())


def with_trace_hashes(spans: pa.Table) -> pa.Table:
    """The values are those of `sampling.sample_hash`."""
    ids = spans["trace_id"].combine_chunks().dictionary_encode()
    digests = (hashlib.md5(id.encode(), usedforsecurity=False).digest() for id in ids.dictionary.to_pylist())
    hashes = pa.array([(int.from_bytes(digest[:8], "little") >> 11) / 2**53 for digest in digests], TRACE_HASH.type)
    return spans.append_column(TRACE_HASH, hashes.take(ids.indices))
