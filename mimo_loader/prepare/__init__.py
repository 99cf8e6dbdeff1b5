"""Conversation -> sample -> a rank's arrays. `BatchTask.run`, in `batch_task`, is a sample's whole way.

The `pipeline` holds the data and the processor. A `template` writes a conversation out, `tokens` tokenises it, and
`sample_builder` joins the two with what a `family` says of the media. `collate` lays a share's samples out, and
`device` puts the result where the trainer wants it. `processor` loads a model's, and `proof` checks us against it.
"""
