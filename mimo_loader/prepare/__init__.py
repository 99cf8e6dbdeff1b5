"""Conversation -> tensors: tokens and masks on every rank that reads, pixels on encoder ranks only.

`images` reads headers and decodes, `chat` renders and masks, a `family` turns image sizes into
placeholders and images into pixels, `processor` loads and proves all that, `collate` makes a batch's
text fields, and `finish` puts a batch on the trainer's device.
"""
