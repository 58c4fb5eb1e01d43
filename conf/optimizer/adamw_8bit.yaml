# AdamW with 8-bit state, from bitsandbytes.
name: adamw_8bit
