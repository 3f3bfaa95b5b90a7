"""What the formats that are translated to and from a chat completion share."""
