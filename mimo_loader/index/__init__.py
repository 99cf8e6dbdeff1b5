"""The index: each sample's token counts, image sizes and usability, measured once and memory-mapped."""
