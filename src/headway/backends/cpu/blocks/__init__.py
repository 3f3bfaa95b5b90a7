"""Packs each kind of block in `models/blocks/` as its file in `csrc/blocks/` reads it."""
