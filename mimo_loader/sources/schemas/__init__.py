"""Row schemas, named as their modules are.

Each module has `COLUMNS`, the sets of columns by any of which it is detected, `PRIORITY`, where the
lowest wins among those that match, and `messages(row, prompt)`, which gives a row's turns. It may
list in `UNLESS` columns beside which it is not detected.
"""
