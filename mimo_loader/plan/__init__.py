"""Sample ids -> micro-batches, and the run's place among them. It does no I/O: a source gives it plain values.

A resume is four steps: `state.upgrade` parses, `compare.match` finds today's datasets in the state, the rest of
`compare` lists what differs, and `resume.restore` builds a new schedule.
"""
