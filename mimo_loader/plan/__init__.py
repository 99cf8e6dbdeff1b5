"""Sample ids -> micro-batches, and the run's place among them. It does no I/O of its own.

`schedule` gives the micro-batches, from the plan that `history` holds; `past` replays earlier ones.
A resume is four steps: `state.upgrade` parses, `compare` and `changes` list what differs in the settings and in the
data, `revise` carries the order over, and `resume.restore` builds a new schedule.
"""
