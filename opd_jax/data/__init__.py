"""From rows to conversations, tokens and batches."""
