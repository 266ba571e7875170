"""From logits to tokens, on the host: sampling, the window rules, speculation and guards. No torch."""
