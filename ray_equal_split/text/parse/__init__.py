"""From a row to a typed example, and to a record of what was left over. No tokenizer is needed."""
