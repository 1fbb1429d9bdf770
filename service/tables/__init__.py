"""Tables, on pyarrow. The API process imports only `messages` and `text_options`; all else runs in a helper."""
