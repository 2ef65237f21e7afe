"""One kind of weight: stored bytes, and a decoding."""
