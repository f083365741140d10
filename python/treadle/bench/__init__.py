"""The benchmark behind `treadle bench`. docs/benchmark.md gives its options and its method.

`command` reads the options. `cases` lists `workloads` in named groups; `variants`, `serving`,
`gradients`, `products` and `rowwise` hold more kinds of them. `sweep` hands each case to a `worker`
process, whose `runner` makes its inputs on one of the `machines` and races it against its peers
with `timing`. `tables` and `chart` present the `results`. `warming` compiles peers ahead of a run.
"""
