"""Between text and token ids: chat templates, trained spans, truncation and decoding."""
