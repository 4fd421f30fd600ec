"""The page of `tqlite report`.

`inventory` finds what a partition holds, and `roles` which of that is the step, the score and the
prompt. `survey` reads a few numbers of every sample, from which `curves` makes the charts.
`picking` puts the groups of rollouts in the order in which `contents` adds them to the page, until
it is full. `page` writes the file, in which the scripts under viewer/ show it.
"""
