#!/bin/sh
# Runs a compiler command, and fails if ptxas says that it serialised wgmma or ignored setmaxnreg.
output=$("$@" 2>&1)
status=$?
[ -z "$output" ] || printf '%s\n' "$output" >&2
case $output in *"(C75"*) exit 1 ;; esac
exit $status
