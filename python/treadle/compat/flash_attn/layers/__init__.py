"""The part of `flash_attn.layers` that holds no parameters."""
