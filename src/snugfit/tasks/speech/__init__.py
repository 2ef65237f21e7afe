"""Speech recognition: by Whisper, or by a CTC model like wav2vec2."""
