"""What the Megatron examples need to run at a tiny size: models, and a way to import Bridge without a GPU."""
