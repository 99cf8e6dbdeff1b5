"""Chat data as a `SampleSource`, which `source` has. `task` is its work for one batch, in a worker.

In the trainer, `planning` gives the plan its rows and costs, and `start_up` checks and logs. `earlier_runs` allows
for what earlier releases made of the same rows. A worker in another process opens the trainer's `snapshot`.
"""
