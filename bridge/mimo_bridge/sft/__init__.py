"""`mimo-sft`: a thin fine-tuning recipe on the real `MimoModel` and Megatron's own schedule."""
