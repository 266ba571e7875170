"""From logits to tokens, on the host: sampling, the window rules, speculative decoding and guards. No torch."""
