"""What each model family computes, described with shared blocks. Nothing here reads a file."""
