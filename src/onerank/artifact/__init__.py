"""What a compiled program is on disk: its manifest, its file format and the cache folder."""
