"""Host and CUDA arrays as bytes, and their checksums."""
