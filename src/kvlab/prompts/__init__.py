"""Text with named spans, turned into token ids and positions."""
