"""From a chat's messages to a prompt, and from its reply to thinking, text and tool calls."""
