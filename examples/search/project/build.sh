#!/bin/sh
# Builds the index of 5,000 releases that the tests query.
set -eu
awk 'BEGIN { for (i = 0; i < 5000; i++) printf "pkg%d %d.%d.%d\n", i % 125, i / 2500, i / 125 % 20, i % 7 }' |
    sort > index.txt
