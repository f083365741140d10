"""The operations, by family. They leave checking their arguments to the C library.

Every one takes `kernel=`, a name from `treadle.kernels` to run instead of the best that serves the
call. Those that return an array take `out=`, one to write instead of a new one.

A backward pass takes its forward call's options, and changes none of its inputs. One that can have
several results takes `into=` in place of `out=`: a tuple with an array to write, or None, for each.
"""
