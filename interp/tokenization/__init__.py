"""From a prompt to token ids, with a name for each position."""
